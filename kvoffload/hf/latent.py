"""Latent attention on the block path: the model's expansion of its cached latents is deferred too."""

from typing import Any

import torch
from torch import Tensor, nn

from device_maps.footprint import EXPANDED_TOKENS
from device_maps.resolver import modules_in
from kvoffload.attention.device import Scoring
from kvoffload.attention.lens import Expand, Lens
from kvoffload.hf import families, ops
from kvoffload.hf.folding import Fold, is_rounding
from kvoffload.hf.model import ModelView
from kvoffload.hf.states import DeferredStates, Update, untouched_update
from kvoffload.hf.wrappers import Wrappers
from kvoffload.records import Layout
from kvoffload.transfer.link import is_capturing


def install(view: ModelView, wrapped: Wrappers) -> None:
    for module in modules_in(view.decoder) if families.has_latents(view.config) else ():
        if hasattr(type(module), families.EXPAND):
            wrapped.wrap(module, families.EXPAND, _defer)


def _defer(module: nn.Module, expand: Expand, /, *args: Any, **kwargs: Any) -> Any:
    source = untouched_update(*args) if len(args) == 2 and not kwargs else None
    if source is None or isinstance(source, Expanded) or source.keys.shape[1] != 1:
        return expand(*args, **kwargs)
    update = Expanded(source, module, expand)
    return DeferredStates(update, False), DeferredStates(update, True)


class Expanded(Update):
    """An update's latents, as the model would have expanded them. `keys` are the new latents, `values` rotary keys."""

    def __init__(self, source: Update, module: nn.Module, expand: Expand) -> None:
        super().__init__(source.layer, source.keys, source.values, source.pieces)
        self.source, self.module, self.expand = source, module, expand

    def like(self, is_values: bool) -> Tensor:
        findings = self.layer.findings
        if self.pieces is not None and findings.likes is not None:
            return findings.likes[is_values]
        keys, values = self.expand(self.keys[:, :, -1:], self.values[:, :, -1:])
        if self.pieces is not None:
            findings.likes = keys[:, :, :0].detach().clone(), values[:, :, :0].detach().clone()
        return values if is_values else keys

    def attend(self, query: Tensor, scoring: Scoring) -> Tensor | None:
        assert self.pieces is not None
        layer, num_queries, num_tokens = self.layer, query.shape[2], self.pieces[-1].end - self.pieces[0].start
        if (fold := self._checked_fold(query, num_tokens)) is None:
            return None
        if layer.may_use_host(num_queries) or fold.is_cheaper(num_queries, num_tokens):
            lens = Lens(layer.store.layout.folded)
            return fold.output(layer.attend(self.pieces, fold.query(query), scoring._replace(lens=lens)))
        dtype = fold.value_map.dtype
        layout = Layout(query.shape[1], query.shape[3], fold.value_map.shape[-2], query.dtype, query.dtype)
        lens = Lens(layout, self._expand_as_now(), max(num_queries, EXPANDED_TOKENS))
        return layer.attend(self.pieces, query, scoring._replace(lens=lens)).to(dtype)

    def attend_in_graph(self, query: Tensor, scoring: Scoring, dense_mask: Tensor | None = None) -> Tensor | None:
        """The graph folds, so that the compiler sees the weights and a CUDA graph can hold the whole step."""
        folds, states = self.layer.findings.folds, (self.keys, self.values)
        if folds is False:
            return None
        fold = Fold.of_weight(self.module, self.expand, query, self.values)
        if fold is None and (fold := Fold.of_behaviour(self.expand, query, *states)) is None:
            return None
        if folds is None and torch.compiler.is_compiling():
            ops.require_fold(self.layer, fold.error(self.expand, *states))
        elif folds is None and is_capturing(query.device):
            return None
        scoring = scoring._replace(lens=Lens(Layout.of(*states).folded))
        mixed = self.source.attend_in_graph(fold.query(query), scoring, dense_mask)
        return None if mixed is None else fold.output(mixed)

    @torch.compiler.disable
    def whole(self) -> tuple[Tensor, Tensor]:
        if self.tensors is None:
            self.tensors = self.expand(*self.source.whole())
        return self.tensors

    @torch.no_grad()
    def _checked_fold(self, query: Tensor, num_tokens: int) -> Fold | None:
        """Adapters and hooks can change from one step to the next, so their matrices are never kept."""
        findings, states = self.layer.findings, (self.keys, self.values)
        fold = Fold.of_weight(self.module, self.expand, query, self.values)
        by_weight = fold is not None
        if not (by_weight and findings.by_weight):
            # A CPU would spend longer on the identity than on so few tokens.
            if not by_weight and query.is_cpu and num_tokens <= self.keys.shape[3]:
                findings.folds, findings.by_weight = None, False
                return None
            fold = fold or Fold.of_behaviour(self.expand, query, *states)
            dtype = self.layer.view.compute_dtype
            findings.folds = fold is not None and is_rounding(fold.error(self.expand, *states), dtype)
            findings.by_weight = by_weight
        return fold if findings.folds else None

    def _expand_as_now(self) -> Expand:
        """Attention turns autocast off, and the model's expansion may need it."""
        kind, (latent_dtype, rotary_dtype) = self.keys.device.type, (self.keys.dtype, self.values.dtype)
        dtype, enabled = torch.get_autocast_dtype(kind), torch.is_autocast_enabled(kind)

        def expand(latents: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:
            with torch.autocast(kind, dtype, enabled):
                return self.expand(latents.to(latent_dtype).contiguous(), rotary.to(rotary_dtype))

        return expand
