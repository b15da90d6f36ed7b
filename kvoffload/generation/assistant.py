"""A cache for the assistant of assisted decoding, which reads the whole prompt too."""

import dataclasses
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import torch
from transformers import PreTrainedModel

from device_maps.footprint import layer_caches
from device_maps.sizes import parse_device, parse_size
from kvoffload.generation.opening import Opening, Request
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.model import ModelView
from kvoffload.store.limits import Budget


def assistants_cache(
    main: Opening,
    assistant: PreTrainedModel,
    num_layers: int | None,
    max_draft: int,
    attach: Callable[[BlockCache], object],
) -> Opening:
    """It takes a part of `main`'s budget for as long as it lives. `num_layers` are run, if not all."""
    assert main.options.budget is not None
    own, others = _token_bytes(assistant, num_layers), _token_bytes(main.view.model, None)
    share = own / max(own + others, 1)
    view = main.view if assistant is main.view.model else ModelView(assistant)
    layers = None if num_layers is None else range(num_layers)
    budget = _part_of(main.options.budget, share)
    options = dataclasses.replace(main.options, budget=budget, remembers=False, own_layers=layers)
    cache = BlockCache(view, options, main.sequence.ledger.pool)
    attach(cache)
    cache.activate_past_recording(recurrent_states_to_keep=max_draft)
    devices = {*view.resolver.devices(), *([torch.device("cpu")] if isinstance(budget, Mapping) else [])}
    main.set_aside(cache, {device: size for device in devices if (size := _given(budget, device))})
    return Opening(cache, Request(main.request.is_managed, chunk_size=main.request.chunk_size))


def restore_layers_after_drafts(drafter: Any) -> None:
    """Early exit drafts with fewer layers in the config, and would leave it so if the draft's cache refused."""
    config, draft = drafter.assistant_model.base_model.config, type(drafter).get_candidates
    weak = weakref.proxy(drafter)

    def get_candidates(*args: Any, **kwargs: Any) -> Any:
        count = config.num_hidden_layers
        try:
            return draft(weak, *args, **kwargs)
        finally:
            config.num_hidden_layers = count

    if hasattr(drafter, "assistant_early_exit"):
        drafter.get_candidates = get_candidates


def _token_bytes(model: PreTrainedModel, num_layers: int | None) -> int:
    return sum(layer.token_bytes for layer in layer_caches(model.config, model.dtype.itemsize)[:num_layers])


def _part_of(budget: Budget, share: float) -> Budget:
    if isinstance(budget, Mapping):
        return {device: _part_of(size, share) for device, size in budget.items()}  # type: ignore[misc]
    return "auto" if str(budget).strip().lower() == "auto" else int(parse_size(budget) * share)


def _given(budget: Budget, device: torch.device) -> int | None:
    sizes = (
        {parse_device(key): size for key, size in budget.items()} if isinstance(budget, Mapping) else {device: budget}
    )
    return size if isinstance(size := sizes.get(device), int) else None
