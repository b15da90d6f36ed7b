"""Our place in transformers' attention and mask registries.

The model keeps its `_attn_implementation`, since dozens of families branch on that name and other threads
may be using the model. The registered functions are wrapped instead, and a wrapper acts only on arguments
that one of our caches made. Every other call reaches the original function unchanged.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers.masking_utils import ALL_MASK_ATTENTION_FUNCTIONS
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from device_maps.errors import KVOffloadError
from kvoffload.attention.device import Scoring
from kvoffload.hf.deferred import Deferred, real
from kvoffload.hf.direct import DirectUpdate
from kvoffload.hf.mask import DeferredMask, mask_or_stand_in
from kvoffload.hf.sparse import SparseLayer
from kvoffload.hf.states import Update, untouched_update

_FUSED = ("sdpa", "flash_attention_2", "flash_attention_3", "flash_attention_4")
_KNOWN = (*_FUSED, "eager", "flex_attention")
# Tensors that a model passes to every attention function, though none of the known ones scores with them.
_BYSTANDERS = ("position_ids", "cache_position", "token_type_ids", "mm_token_type_ids", "labels", "s_aux")
_SHORT_PROMPTS = range(17, 129)
_AS_STORED = (Update, DirectUpdate)


@functools.cache
def install() -> None:
    """Called when the first cache is made, so that importing changes nothing."""
    for name in _KNOWN:
        ALL_MASK_ATTENTION_FUNCTIONS[name] = functools.partial(mask_or_stand_in, name)
    # Each model file has its own eager function, which is only ever seen as this method's default.
    ALL_ATTENTION_FUNCTIONS.get_interface = _get_interface  # type: ignore[method-assign]


def _get_interface(attn_implementation: str, default: Callable[..., Any]) -> Callable[..., Any]:
    original = type(ALL_ATTENTION_FUNCTIONS).get_interface(ALL_ATTENTION_FUNCTIONS, attn_implementation, default)
    return functools.partial(_attention, attn_implementation, original)


def _attention(name: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """The arguments are `module, query, key, value, attention_mask`, the last of them often by keyword."""
    if 4 <= len(args) <= 5 and (update := untouched_update(args[2], args[3])) is not None:
        module, query, end = args[0], args[1], update.end
        mask = args[4] if len(args) == 5 else kwargs.get("attention_mask")
        is_direct = type(update) is DirectUpdate and name in _FUSED
        if is_direct and (output := update.attend_directly(module, query, mask, kwargs)) is not None:  # type: ignore[attr-defined]
            return output, None
        plain = mask if isinstance(mask, DeferredMask) and mask.is_plain else None
        if end is not None and not torch.compiler.is_compiling():
            _check_belongs(update, end, module, plain)
        scoring, output = _scoring(name, update, module, query, plain, kwargs), None
        # A model builds its mask from the indices, which flash attention gets alone.
        if scoring is not None and (
            scoring.indices is not None
            or (plain is not None and (plain.window, plain.num_queries) == (scoring.window, query.shape[2]))
        ):
            if end is None:
                output = update.attend_in_graph(query, scoring)
            # A short prompt has no KV but its own, and on a CPU the model's attention is then the quickest.
            elif type(update) in _AS_STORED and query.is_cpu and update.keys.shape[2] == end in _SHORT_PROMPTS:
                args = (module, query, update.keys, update.values, *args[4:])
            else:
                output = update.attend(query, scoring)
        elif scoring is not None and end is None and _suits_sdpa(mask, scoring):
            output = update.attend_in_graph(query, scoring, mask)  # The caller's own mask, without a graph break.
        if output is not None:
            return output, None
        if end is None and len(args) == 5 and isinstance(mask, Tensor) and isinstance(update.layer, SparseLayer):
            args = (*args[:4], mask[..., : update.whole()[0].shape[2]])  # It was built for the whole capacity.
    elif not any(isinstance(argument, Deferred) for argument in (*args[2:], *kwargs.values())):
        return original(*args, **kwargs)
    return original(*map(_resolved, args), **{key: _resolved(value) for key, value in kwargs.items()})


def _resolved(argument: object) -> object:
    return argument.for_attention() if isinstance(argument, DeferredMask) else real(argument)


def _check_belongs(update: Update, end: int, module: nn.Module, mask: DeferredMask | None) -> None:
    layer = update.layer
    if layer.sequence.step is None:  # Our model's passes are declared, so this may be another's.
        try:
            layer.view.check_owns(module)
        except KVOffloadError:
            layer.sequence.rewind(end - update.keys.shape[2])
            raise
    if mask is not None and mask.end != end:
        count = update.keys.shape[2]
        raise layer.out_of_step(end - count, int(mask.end) - count)


def _scoring(
    name: str,
    update: Update,
    module: nn.Module,
    query: Tensor,
    mask: DeferredMask | None,
    kwargs: dict[str, Any],
) -> Scoring | None:
    """How this call scores keys, or `None` if it asks for more than our attention does."""
    if name not in _KNOWN or (name == "eager" and not update.layer.view.describes_attention):
        return None
    if not (query.is_cpu or query.is_cuda) or query.device != update.keys.device:
        return None
    is_causal = kwargs.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        return None
    wants_weights = name == "eager" and kwargs.get("output_attentions", update.layer.view.config.output_attentions)
    if wants_weights or kwargs.get("dropout"):
        return None
    indices = None
    for key, value in kwargs.items():
        if isinstance(value, Tensor) and key not in _BYSTANDERS and key != "attention_mask":
            is_selection = key == "indices" and mask is None and isinstance(update.layer, SparseLayer)
            if not is_selection or value.shape[:-1] != (query.shape[0], query.shape[2]):
                return None
            indices = value.to(query.device)
    scale, softcap, sinks = kwargs.get("scaling"), kwargs.get("softcap"), kwargs.get("s_aux")
    if name == "sdpa" and (softcap is not None or sinks is not None):
        return None  # transformers' SDPA has neither, and the result must be that name's.
    scale = query.shape[3] ** -0.5 if scale is None else scale
    padding, is_chunked = (None, False) if mask is None else (mask.padding, mask.is_chunked)
    return Scoring(scale, update.layer.sliding_window, softcap, padding, sinks, None, None, indices, is_chunked)


def _suits_sdpa(mask: Any, scoring: Scoring) -> bool:
    return isinstance(mask, Tensor) and mask.ndim == 4 and scoring.softcap is None and scoring.sinks is None
