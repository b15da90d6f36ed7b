"""Rotary embeddings whose frequencies depend on the length: every chunk must use the whole prompt's."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from kvoffload.hf.model import ModelView
from kvoffload.prefix.fingerprint import has_varying_rope
from kvoffload.prefix.probe import in_this_thread


class VaryingRope:
    """The model's rotary embeddings of that kind. Most models have none."""

    def __init__(self, view: ModelView) -> None:
        parameters = str(getattr(view.config, "rope_parameters", ""))
        may_vary = "dynamic" in parameters or "longrope" in parameters
        self._modules: list[Any] = list(filter(has_varying_rope, view.decoder.modules())) if may_vary else []

    def regime(self, find_last_position: Callable[[], Tensor]) -> str | None:
        """Equal for two calls at which the frequencies are; `None` where they depend on earlier calls too."""
        last_position = int(find_last_position()) if self._modules else 0
        regimes = []
        for module in self._modules:
            parameters = module.config.rope_parameters
            for rope in [parameters] if "rope_type" in parameters else parameters.values():
                if rope["rope_type"] == "longrope":
                    regimes.append("long" if last_position >= rope["original_max_position_embeddings"] else "short")
                elif "dynamic" in rope["rope_type"] and last_position + 1 >= module.original_max_seq_len:
                    return None
        return " ".join(regimes)

    @contextmanager
    def reaching(self, last_position: Tensor) -> Iterator[None]:
        """Shows the modules one more position, the prompt's last, in this thread's calls."""
        is_ours = in_this_thread()

        def extended(positions: Tensor) -> Tensor:
            return torch.cat((positions, last_position.to(positions).expand(*positions.shape[:-1], 1)), dim=-1)

        def add(module: nn.Module, args: tuple[Any, ...], kwargs: Any = None) -> Any:
            if not is_ours():
                return None
            if "position_ids" in kwargs:
                return args, kwargs | {"position_ids": extended(kwargs["position_ids"])}
            return (args[0], extended(args[1]), *args[2:]), kwargs

        def drop(module: nn.Module, args: Any, embeddings: Any) -> Any:
            if not is_ours():
                return None
            if isinstance(embeddings, Tensor):
                return embeddings[..., :-1, :]
            return tuple(part[..., :-1, :] for part in embeddings)

        with ExitStack() as hooks:
            for module in self._modules:
                hooks.enter_context(module.register_forward_pre_hook(add, with_kwargs=True))
                hooks.enter_context(module.register_forward_hook(drop))
            yield
