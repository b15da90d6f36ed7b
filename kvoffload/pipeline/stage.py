"""This rank's part of a model that was loaded with `pp_size`.

transformers hands a later stage its hidden states as `inputs_embeds`, so whatever a model does to embeddings is
done again on every rank. Here they take the place of the output of the layer before the stage's first.
"""

import math
import weakref
from collections import UserDict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedModel
from transformers.modeling_outputs import CausalLMOutputWithPast

from device_maps import compat
from device_maps.errors import UnsupportedModelError
from device_maps.placement import UNLIMITED
from kvoffload.cache.sequence import Sequence
from kvoffload.cache.step import PassEnded
from kvoffload.hf.cache import BlockCache
from kvoffload.pipeline.channel import Channel, Message

_STAGES: "weakref.WeakKeyDictionary[PreTrainedModel, Stage]" = weakref.WeakKeyDictionary()
_NOT_GATHERED = ("labels", "output_attentions", "output_hidden_states")


def stage_of(model: PreTrainedModel) -> "Stage":
    return _STAGES.get(model) or _STAGES.setdefault(model, Stage(model))


def local_layers(model: PreTrainedModel) -> range:
    stage = compat.pipeline_stage(model)
    return range(*stage.layer_range_for_rank(stage.pp_rank, len(_layers_of(model))))


def _layers_of(model: PreTrainedModel) -> nn.ModuleList:
    return cast(nn.ModuleList, model.base_model.layers)


def forward_stage(model: PreTrainedModel, forward: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    cache = None if torch.compiler.is_compiling() else kwargs.get("cache", kwargs.get("past_key_values"))
    return (
        stage_of(model).forward(model, cache, args, kwargs)
        if isinstance(cache, BlockCache)
        else forward(*args, **kwargs)
    )


class Stage:
    """Runs this rank's layers between a receive and a send."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.channel = Channel(compat.pipeline_stage(model).pp_group)
        self.shares_logits = True
        """Otherwise only the last rank's forward pass returns any."""
        self._layers = _layers_of(model)
        self._local = local_layers(model)
        self._tuple_length = 0
        """Of a layer's output; 0 for a bare tensor."""
        self._is_checked = False

    @contextmanager
    def joined(self, model: PreTrainedModel, sequence: Sequence) -> Iterator[None]:
        """Work that all ranks do together. A failure in it ends it on all of them."""
        with self.channel.open():
            if not self._is_checked:
                self._check(model)
            try:
                yield
            except BaseException:
                sequence.mark_broken()  # Ranks stop at different tokens.
                raise

    def forward(
        self, model: PreTrainedModel, cache: BlockCache, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> CausalLMOutputWithPast:
        for name in _NOT_GATHERED:
            if kwargs.get(name) is not None and kwargs[name] is not False:
                raise UnsupportedModelError(f"A model loaded with pp_size returns only logits: leave out `{name}`.")
        logits = None
        with self.joined(model, cache.sequence):
            with self._cut(model, self._receive, self._send), suppress(PassEnded):
                logits = type(model).forward(model, *args, **kwargs | {"return_dict": True}).logits
            if self.shares_logits and not (cache.sequence.step and cache.sequence.step.only_fills):
                logits = self.channel.from_last(logits, model.device)
        return CausalLMOutputWithPast(logits=logits, cache=cache)

    def _receive(self, like: Tensor) -> Tensor:
        peer = self.channel.rank - 1
        hidden = self.channel.receive(Message.HIDDEN_STATES, peer, like.device)
        if hidden.shape != like.shape:
            raise self.channel.disagreement(peer, f"sent a shape of {list(hidden.shape)}, not {list(like.shape)}")
        return hidden

    def _send(self, hidden: Tensor) -> None:
        self.channel.send(Message.HIDDEN_STATES, hidden, self.channel.rank + 1)

    @contextmanager
    def _cut(
        self, model: PreTrainedModel, receive: Callable[[Tensor], Tensor], send: Callable[[Tensor], None]
    ) -> Iterator[None]:
        """Makes a forward pass begin with `receive` and end with `send`, where there is a rank to talk to."""

        def embed(module: nn.Module, args: Any, output: Any) -> Tensor:
            # NaN, so that the check finds any use of what this rank has not computed.
            nothing = torch.full((), math.nan, dtype=model.dtype, device=args[0].device)
            return nothing.expand(*args[0].shape, model.config.hidden_size)

        def skip(layer: nn.Module, args: Any, hidden: Tensor) -> Any:
            hidden = receive(hidden) if layer is self._layers[self._local.start - 1] else hidden
            return (hidden, *[None] * (self._tuple_length - 1)) if self._tuple_length else hidden

        def leave(layer: nn.Module, args: Any, output: Any) -> None:
            send(output if isinstance(output, Tensor) else output[0])
            raise PassEnded

        with ExitStack() as hooks:
            if self.channel.rank:
                hooks.enter_context(model.base_model.get_submodule("embed_tokens").register_forward_hook(embed))
                for index in range(0 if self._tuple_length else self._local.start - 1, self._local.start):
                    hooks.enter_context(self._layers[index].register_forward_hook(skip))
            if self.channel.rank != self.channel.last:
                hooks.enter_context(self._layers[self._local.stop - 1].register_forward_hook(leave))
            yield

    def _check(self, model: PreTrainedModel) -> None:
        """Refuses, on every rank, a model whose layers pass on more than their hidden states."""
        is_first = self.channel.rank == 0
        reason = self._trial(model) if is_first else None
        self._tuple_length = self.channel.least(self._tuple_length if is_first else UNLIMITED)
        reason = reason if is_first else self._trial(model)
        if not self.channel.least(int(reason is None)):
            raise UnsupportedModelError(
                f"{type(model).__name__} cannot be split by pp_size: {reason or 'see the other ranks for the reason'}. "
                "Split it within one process, with device_maps.plan."
            )
        self._is_checked = True

    def _trial(self, model: PreTrainedModel) -> str | None:
        """Runs two tokens through this stage alone, and says what is wrong with that."""
        outputs: list[Any] = []
        arguments: list[Any] = []
        results: list[Tensor] = []

        def note(layer: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
            arguments.extend([*args, *kwargs.values()])
            outputs.append(output)

        if not self._local:
            return "there are more ranks than layers"
        try:
            with ExitStack() as hooks, torch.no_grad(), suppress(PassEnded):
                for index in self._local:
                    hooks.enter_context(self._layers[index].register_forward_hook(note, with_kwargs=True))
                hooks.enter_context(self._cut(model, torch.ones_like, results.append))
                ids = torch.ones((1, 2), dtype=torch.long, device=model.device)
                results.append(type(model).forward(model, ids, cache=DynamicCache(config=model.config)).logits)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            return f"a stage does not run alone ({error!r})"
        self._tuple_length = 0 if isinstance(outputs[0], Tensor) else len(outputs[0])
        extras = [extra for output in outputs if not isinstance(output, Tensor) for extra in output[1:]]
        shared = [argument for argument in arguments if isinstance(argument, dict | UserDict | list)]
        if len(outputs) != len(self._local):
            return "it runs its layers more than once"
        if shared or any(extra is not None for extra in extras) or results[0].isnan().any():
            return "its layers depend on more than the hidden states of the layer before"
        return None
