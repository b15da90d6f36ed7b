"""The arguments of a call to a model's decoder stack, and how to take a part of them."""

import inspect
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from kvoffload.adapter.mask import DeferredMask
from kvoffload.transfer.link import send

# The arguments with an entry for each token, and the dimension of those entries.
_PER_TOKEN = {
    "input_ids": 1,
    "inputs_embeds": 1,
    "per_layer_inputs": 1,
    "position_ids": -1,
    "token_type_ids": -1,
}
_PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
_HASHED_AT_ONCE = 1 << 20


class Prompt:
    def __init__(self, decoder: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        names = list(inspect.signature(decoder.forward).parameters) if args else []
        self.arguments = dict(zip(names, args, strict=False)) | kwargs
        self._config = decoder.config
        ids = self.arguments.get("input_ids")
        self.tokens: Tensor = self.arguments["inputs_embeds"] if ids is None else ids
        self.batch_size, self.length = self.tokens.shape[:2]

    def is_divisible(self, start: int = 0) -> bool:
        """Whether we know how every argument relates to the tokens, and only the last outputs are wanted."""
        if any(self.arguments.get(name) or getattr(self._config, name, False) for name in _PER_TOKEN_OUTPUTS):
            return False
        for name, value in self.arguments.items():
            if name in _PER_TOKEN and value is not None:
                if value.shape[_PER_TOKEN[name]] != self.length:
                    return False
            elif name != "attention_mask" and not _is_setting(value):
                return False
        padding_shape = (self.batch_size, start + self.length)
        return all(isinstance(mask, DeferredMask) or mask.shape == padding_shape for mask in self._masks())

    @property
    def has_overlay(self) -> bool:
        """Whether the mask is more than causal, as where the tokens of an image all see each other."""
        return any(isinstance(mask, DeferredMask) and not mask.is_plain for mask in self._masks())

    def uncuttable(self) -> set[int]:
        """The positions at which no chunk may begin, because the token before attends to them."""
        return set((self._sees_next().any(dim=0).nonzero().view(-1) + 1).tolist()) if self.has_overlay else set()

    def last_position(self, start: int = 0) -> Tensor:
        positions = self.arguments.get("position_ids")
        return torch.tensor(start + self.length - 1) if positions is None else positions.max()

    def marks(self, start: int = 0) -> Tensor:
        """What a `Transcript` keeps of these tokens, the first of which is at `start`."""
        shape = (self.batch_size, self.length)
        tokens = self.tokens.cpu() if self.tokens.ndim == 2 else _hashes(self.tokens)
        for name in ("token_type_ids", "per_layer_inputs"):
            if (extra := self.arguments.get(name)) is not None:
                tokens = tokens * 1_000_003 + _hashes(extra.reshape(*shape, -1))
        roles = 2 * self._sees_next() + 1
        for mask in self._masks():
            if (padding := mask.padding if isinstance(mask, DeferredMask) else mask) is not None:
                roles -= (padding[:, start : start + self.length] == 0).cpu().long()
                break
        positions = self.arguments.get("position_ids")
        positions = torch.arange(start, start + self.length) if positions is None else positions.cpu()
        if positions.ndim == 3:  # Several axes, as in Qwen2-VL.
            positions = _hashes(positions.permute(1, 2, 0))
        return torch.stack((tokens.long(), roles, positions.long().expand(shape)), dim=2)

    def part(self, start: int, end: int, rows: list[int], cache: Cache) -> dict[str, Any]:
        """The arguments for some tokens and rows. `cache` holds the tokens before `start`."""

        def select(tensor: Tensor, dim: int = 0) -> Tensor:
            if len(rows) == self.batch_size or tensor.shape[dim] != self.batch_size:
                return tensor
            return tensor.index_select(dim, send(torch.tensor(rows), tensor.device))

        def cut(mask: Any) -> Any:
            if isinstance(mask, DeferredMask):
                padding = None if mask.padding is None else select(mask.padding[:, :end])
                return mask.for_step(cache, len(rows), end - start, padding)
            return None if mask is None else select(mask[:, :end])

        arguments = dict(self.arguments)
        for name, dim in _PER_TOKEN.items():
            if (tensor := arguments.get(name)) is not None:
                rows_dim = tensor.ndim - 2 if name == "position_ids" else 0
                arguments[name] = select(tensor.narrow(dim, start, end - start), rows_dim).contiguous()
        if (mask := arguments.get("attention_mask")) is not None:
            by_kind = isinstance(mask, dict)
            arguments["attention_mask"] = {kind: cut(each) for kind, each in mask.items()} if by_kind else cut(mask)
        return arguments

    def _sees_next(self) -> Tensor:
        seen = torch.zeros((self.batch_size, self.length), dtype=torch.bool, device="cpu")
        for mask in self._masks():
            if isinstance(mask, DeferredMask) and not mask.is_plain:
                seen[:, :-1] |= mask.sees_next().cpu()
        return seen

    def _masks(self) -> Iterator[Any]:
        mask = self.arguments.get("attention_mask")
        return (each for each in (mask.values() if isinstance(mask, dict) else [mask]) if each is not None)


def _is_setting(argument: Any) -> bool:
    return isinstance(argument, Cache | int | float | str | None) or (isinstance(argument, dict) and not argument)


def _hashes(vectors: Tensor) -> Tensor:
    """A 64-bit hash of each vector in `[batch, tokens, width]`, on the CPU."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[vectors.itemsize]
    odd = 2 * torch.randint(1 << 62, vectors.shape[2:], generator=torch.Generator().manual_seed(0), device="cpu") + 1
    weights = send(odd, vectors.device)
    step = max(1, _HASHED_AT_ONCE // vectors[:, 0].numel())
    return torch.cat([(part.view(bits) * weights).sum(dim=2) for part in vectors.split(step, dim=1)], dim=1).cpu()
