"""The up-projection of latent attention as matrices, which can be applied to the queries and the output instead.

A model caches a *latent* and a *rotary* key for each token, and expands them to every head: a head's key is a linear
map of the latent followed by the rotary key, and its value is another such map. A query that has been multiplied by
the first map can attend to the cached pair as it is, and the second map then applies to the result.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from device_maps import compat
from kvoffload.attention.lens import Expand
from kvoffload.hf import families

_CHECKED_TOKENS = 2
# The relative error of an expanded token. That of bf16 also covers layers that quantize their input.
_TOLERANCES = {torch.bfloat16: 8e-2, torch.float16: 1e-2}
_EXACT_TOLERANCE = 1e-4


@dataclass
class Findings:
    """What eager steps have seen of one layer's expansion."""

    folds: bool | None = None
    """Whether the matrices gave what the model does, when they were last compared."""
    by_weight: bool = False
    """Whether those matrices were the weight of a plain layer, which needs no comparing again."""
    likes: tuple[Tensor, Tensor] | None = None
    """Expanded keys and values of no tokens."""


class Fold(NamedTuple):
    key_map: Tensor
    """`[heads, key_width - rotary_width, rank]`, or with the batch first if each row may have its own adapter."""
    value_map: Tensor
    """The same with `value_width`."""
    both: Tensor | None = None
    """The weight of which the two are slices, on a CPU. Its batched product would first copy a slice."""

    @classmethod
    def of_weight(cls, module: nn.Module, expand: Expand, query: Tensor, rotary: Tensor) -> "Fold | None":
        """Views of the projection's weight, if that is all there is to it. They take no memory and cannot go stale."""
        projection: Any = getattr(module, families.LATENT_PROJECTION, None)
        if not (compat.is_plain_linear(projection) and compat.is_method_of_class(module, expand, families.EXPAND)):
            return None
        weight, heads, width = projection.weight, query.shape[1], query.shape[3] - rotary.shape[3]
        if weight.device != query.device or weight.shape[0] % heads or not 0 < width < weight.shape[0] // heads:
            return None
        by_head = weight.view(heads, -1, weight.shape[1])
        return cls(by_head[:, :width], by_head[:, width:], by_head if by_head.is_cpu else None)

    @classmethod
    def of_behaviour(cls, expand: Expand, query: Tensor, latents: Tensor, rotary: Tensor) -> "Fold | None":
        """From expanding an identity, which sees through quantization, adapters, hooks and offloaded weights."""
        rows, rank = latents.shape[0], latents.shape[3]
        identity = torch.eye(rank, dtype=latents.dtype, device=latents.device).repeat(rows, 1, 1, 1)
        keys, values = expand(identity, rotary.new_zeros((rows, 1, rank, rotary.shape[3])))
        if keys.shape != (*query.shape[:2], rank, query.shape[3]) or values.shape[:3] != keys.shape[:3]:
            return None
        return cls(keys[..., : query.shape[3] - rotary.shape[3]].mT, values.mT)

    def error(self, expand: Expand, latents: Tensor, rotary: Tensor) -> Tensor:
        """The largest relative difference between some made-up tokens as the model expands them, and as these do."""
        latents, rotary = _made_up(latents), _made_up(rotary)
        keys, values = expand(latents, rotary)
        by_head = latents.expand(-1, self.key_map.shape[-3], -1, -1)
        ours = [_times(by_head, self.key_map.mT), rotary.expand(*by_head.shape[:3], -1)]
        ours.append(_times(by_head, self.value_map.mT))
        width, errors = self.key_map.shape[-2], []
        for actual, expected in zip(ours, (keys[..., :width], keys[..., width:], values), strict=True):
            if actual.shape != expected.shape:
                return latents.new_full((), torch.inf)
            difference, size = (each.float().square().sum(dim=(1, 3)) for each in (actual - expected, expected))
            errors.append(difference / size.clamp_min(1e-30))
        return torch.stack(errors).max().sqrt()

    def query(self, query: Tensor) -> Tensor:
        """From `[batch, heads, queries, key_width]` to queries of the cached pair."""
        width = self.key_map.shape[-2]
        if self.both is None:
            mapped = _times(query[..., :width], self.key_map)
        else:
            mapped = _times(nn.functional.pad(query[..., :width], (0, self.value_map.shape[-2])), self.both)
        return torch.cat((mapped.to(query.dtype), query[..., width:]), dim=3)

    def output(self, mixed: Tensor) -> Tensor:
        """From `[batch, queries, heads, rank]` to `[batch, queries, heads, value_width]`."""
        mapped = _times(mixed.transpose(1, 2), (self.value_map if self.both is None else self.both).mT)
        return mapped[..., -self.value_map.shape[-2] :].transpose(1, 2).contiguous()

    def is_cheaper(self, num_queries: int, num_tokens: int) -> bool:
        """Than expanding. Folding maps the queries instead of the tokens, but makes each score and sum wider."""
        rank, width = self.key_map.shape[-1], self.key_map.shape[-2] + self.value_map.shape[-2]
        return num_queries * num_tokens * (2 * rank - width) < (num_tokens - num_queries) * rank * width


def is_rounding(error: Tensor, dtype: torch.dtype) -> bool:
    return float(error) <= _TOLERANCES.get(dtype, _EXACT_TOLERANCE)


def _made_up(like: Tensor) -> Tensor:
    """Of the size of normalized states. Real ones might be zeros, and random ones would change what a seed gives."""
    states = torch.arange(_CHECKED_TOKENS * like.shape[3], device=like.device).square().float().sin() * 2**0.5
    return states.to(like.dtype).view(_CHECKED_TOKENS, -1).repeat(like.shape[0], 1, 1, 1)


def _times(states: Tensor, matrices: Tensor) -> Tensor:
    """`[batch, heads, tokens, n]` times each head's `[n, m]`. `matmul` would copy shared matrices for each row."""
    states = states.to(matrices.dtype)
    if matrices.ndim == 4:
        return states @ matrices
    product = torch.bmm(states.transpose(0, 1).flatten(1, 2), matrices)
    return product.unflatten(1, (states.shape[0], -1)).transpose(0, 1)
