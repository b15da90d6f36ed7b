"""Divides a model's layers over GPUs so that its KV and activations fit beside the weights."""

import bisect
import functools
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch

from device_maps import footprint, placement
from device_maps.errors import BudgetError, UnsupportedModelError
from device_maps.memory import free_bytes, headroom
from device_maps.parts import model_without_weights, parts_of
from device_maps.plans import DevicePlan, Plan
from device_maps.sizes import DeviceKey, Size, format_size, parse_sizes

_CPU = torch.device("cpu")
# About how much slower a decoding step reads a byte over PCIe 4 than from a consumer GPU's own memory.
_LINK_COST = 40
# Copies of the token ids, the mask and the positions in `generate`.
_BOOKKEEPING_BYTES = 4 * 8
_LONGEST = 1 << 32


def plan(
    model_or_name_or_config: Any,
    *,
    tokens: int,
    batch_size: int = 1,
    max_memory: Mapping[DeviceKey, Size] | None = None,
    dtype: torch.dtype | str | None = None,
) -> Plan:
    """Plans where a model's weights and KV go. No weights are loaded.

    Args:
        model_or_name_or_config: A transformers model, its name or folder, or its config.
        tokens: The longest sequence, prompt and answer together.
        batch_size: Rows, counting each beam or sample.
        max_memory: The memory to use, like `{0: "8GiB", 1: "24GiB", "cpu": "64GiB"}`. The GPUs need not be this
            machine's. By default, what is free here; without `"cpu"`, the host memory that is free here.
        dtype: Of the weights. By default the checkpoint's.

    Raises:
        BudgetError: If nothing fits. It says how much is missing and what would fit.
    """
    for name, value in (("tokens", tokens), ("batch_size", batch_size)):
        if type(value) is not int or value < 1:
            raise ValueError(f"{name} must be a positive integer, not {value!r}.")
    if max_memory is None:
        max_memory = {index: free_bytes(torch.device("cuda", index)) for index in range(torch.cuda.device_count())}
    capacities = {_CPU: free_bytes(_CPU)} | parse_sizes(max_memory)
    return _Planner(model_without_weights(model_or_name_or_config, _parse_dtype(dtype)), capacities, batch_size).plan(
        tokens
    )


class _Stage(NamedTuple):
    plan: DevicePlan
    offloaded: int
    missing: int
    """Bytes that the device lacks for these layers to run at all."""


class _Planner:
    def __init__(self, model: Any, capacities: dict[torch.device, int], batch_size: int) -> None:
        itemsize, self._dtype = model.dtype.itemsize, str(model.dtype).removeprefix("torch.")
        self._parts = parts_of(model)
        self._caches = footprint.layer_caches(model.config, itemsize)
        if len(self._caches) != len(self._parts.layers):
            raise UnsupportedModelError(
                f"{type(model).__name__} has {len(self._parts.layers)} layers and {len(self._caches)} cache layers, "
                "so its KV cannot be planned by layer. Use device_map='balanced'."
            )
        self._batch_size, self._capacities = batch_size, capacities
        self._devices = sorted((d for d in capacities if d != _CPU), key=lambda d: d.index) or [_CPU]
        self._activation_bytes = footprint.activation_bytes(model.config, itemsize)
        self._unchunked_activation_bytes = footprint.activation_bytes(model.config, itemsize, merges=False)
        self._itemsize = itemsize
        # The model's own logits, and generate's fp32 copies of them.
        self._logit_bytes = model.config.get_text_config(decoder=True).vocab_size * (itemsize + 8)

    def plan(self, tokens: int) -> Plan:
        spans = self._divide(tokens)
        stages = self._stages(spans, tokens)
        if missing := self._missing(stages):
            raise self._refusal(stages, tokens, missing)
        rooms = [(stage.plan.capacity - stage.plan.weights, stage.plan.budget) for stage in stages]
        on_gpu = self._devices != [_CPU]
        chunk = footprint.chunk_tokens(rooms, self._activation_bytes, tokens, self._batch_size, on_gpu=on_gpu)
        devices = [stage.plan for stage in self._stages(spans, tokens, chunk)]
        max_tokens = {"cpu": _longest(lambda n: not self._missing(self._stages(spans, n)))}
        if on_gpu:
            offloaded = sum(stage.offloaded for stage in stages)
            devices.append(DevicePlan("cpu", self._capacities[_CPU], 0, 0, 0, offloaded, 0, 0, self._host_budget()))
            resident = _longest(lambda n: not any(s.offloaded or s.missing for s in self._stages(spans, n)))
            max_tokens = {"gpu": resident, **max_tokens}
        return Plan(tokens, self._batch_size, self._dtype, self._device_map(devices), devices, chunk, max_tokens)

    def _divide(self, tokens: int) -> dict[torch.device, range]:
        """Consecutive layers for each device, such that the slowest stage of a decoding step is the fastest."""
        count = len(self._caches)

        @functools.cache
        def best(index: int, first: int) -> tuple[tuple[float, float], tuple[tuple[torch.device, range], ...]]:
            if first == count or index == len(self._devices):
                return (0 if first == count else math.inf, 0), ()
            options = [best(index + 1, first)]
            for end in range(first + 1, count + 1):
                stage = self._stage(self._devices[index], range(first, end), tokens)
                cost = stage.plan.weights + stage.plan.kv + _LINK_COST * stage.offloaded
                (missing, slowest), rest = best(index + 1, end)
                options.append(
                    (
                        (missing + stage.missing, max(slowest, cost)),
                        ((self._devices[index], range(first, end)), *rest),
                    )
                )
            return min(options, key=lambda option: option[0])

        return dict(best(0, 0)[1])

    def _stages(
        self, spans: dict[torch.device, range], tokens: int, chunk: int = footprint.SMALLEST_CHUNK
    ) -> list[_Stage]:
        return [self._stage(device, layers, tokens, chunk) for device, layers in spans.items()]

    def _stage(self, device: torch.device, layers: range, tokens: int, chunk: int = footprint.SMALLEST_CHUNK) -> _Stage:
        rows, caches = self._batch_size, self._caches[layers.start : layers.stop]
        is_first, is_last = layers.start == 0, layers.stop == len(self._caches)
        weights = sum(part.weights for part in self._parts.layers[layers.start : layers.stop])
        weights += is_first * self._parts.first.weights + is_last * self._parts.last.weights
        per_context = max(cache.expanded_bytes for cache in caches) + is_first * _BOOKKEEPING_BYTES
        fixed = rows * (tokens * per_context + (is_first or is_last) * self._logit_bytes)
        chunk = min(chunk, tokens)
        windows = [cache.window for cache in caches if cache.window and cache.window < tokens]
        per_token = self._activation_bytes if chunk < tokens else self._unchunked_activation_bytes
        activations = fixed + rows * chunk * per_token
        activations += footprint.window_mask_bytes(max(windows), chunk, self._itemsize) if windows else 0
        free = self._capacities[device] - weights
        needed = fixed + 2 * rows * footprint.SMALLEST_CHUNK * self._activation_bytes
        budget = free - max(headroom(max(free, 0)) + fixed, needed)

        state = rows * sum(cache.state_bytes for cache in caches)
        growing = [(cache.window, rows * cache.token_bytes) for cache in caches if cache.token_bytes]
        widest = max((size for _, size in growing), default=0)
        smallest = state + placement.smallest_limit(len(caches), widest)
        kv, staging, offloaded = _fill(max(budget, smallest), state, growing, tokens, spills=device != _CPU)
        name = "cpu" if device == _CPU else device.index
        stage = DevicePlan(
            name,
            self._capacities[device],
            layers.start,
            len(layers),
            weights,
            kv,
            staging,
            activations,
            budget,
        )
        # Up to half of what is added goes to the headroom.
        missing = (
            0
            if budget >= smallest
            else max(needed + smallest, smallest + fixed + min(smallest + fixed, 1 << 30)) - free
        )
        return _Stage(stage, offloaded, max(missing, budget < smallest))

    def _host_budget(self) -> int:
        return 0 if self._devices == [_CPU] else self._capacities[_CPU] - headroom(self._capacities[_CPU])

    def _missing(self, stages: list[_Stage]) -> dict[str, int]:
        pinned = sum(placement.pinned_bytes(stage.offloaded, stage.plan.num_layers) for stage in stages)
        missing = {
            "GPU": sum(stage.missing for stage in stages),
            "host": max(0, pinned - self._host_budget()),
        }
        if self._devices == [_CPU]:
            missing = {"host": missing["GPU"] + sum(stage.offloaded for stage in stages)}
        return {tier: size for tier, size in missing.items() if size}

    def _refusal(self, stages: list[_Stage], tokens: int, missing: dict[str, int]) -> BudgetError:
        lacks = " and ".join(f"{format_size(size)} more of {tier} memory" for tier, size in missing.items())
        shortest = self._divide(1)
        fitting = _longest(lambda n: not self._missing(self._stages(shortest, n)))
        weights = format_size(sum(stage.plan.weights for stage in stages))
        advice = (
            f"Up to {fitting:,} tokens would fit; an offload_folder takes what host memory cannot."
            if fitting
            else f"No length fits beside {weights} of weights: use a smaller dtype, a quantized model or more GPUs."
        )
        return BudgetError(f"{self._batch_size} x {tokens:,} tokens need about {lacks}. {advice}")

    def _device_map(self, devices: list[DevicePlan]) -> dict[str, int | str]:
        used = [device for device in devices if device.num_layers]
        if len(used) == 1:
            return {"": used[0].device}
        device_map = dict.fromkeys(self._parts.first.names, used[0].device)
        for device in used:
            for layer in self._parts.layers[device.first_layer : device.first_layer + device.num_layers]:
                device_map |= dict.fromkeys(layer.names, device.device)
        return device_map | dict.fromkeys(self._parts.last.names, used[-1].device)


def _fill(
    budget: int, state: int, layers: list[tuple[int | None, int]], tokens: int, *, spills: bool
) -> tuple[int, int, int]:
    """The bytes of resident KV, of staging, and of offloaded KV, for layers given as (window, token bytes)."""
    if not layers:
        return state, 0, 0
    staging = spills * placement.NUM_SLOTS * placement.slot_bytes(budget - state, max(size for _, size in layers))
    needs = [placement.window_bytes(window, size) if window else placement.UNLIMITED for window, size in layers]
    share = placement.fair_share(budget - staging - state, needs, spills=spills)
    resident = offloaded = 0
    for window, size in layers:
        wanted = min(tokens, placement.with_spare(window) if window else tokens) * size
        room = share - spills * placement.block_tokens(share, size) * size
        resident += wanted if wanted <= room else share
        offloaded += max(0, wanted - room)
    return state + resident, staging if offloaded else 0, offloaded


def _longest(fits: Callable[[int], bool]) -> int | None:
    if fits(_LONGEST):
        return None
    return bisect.bisect_left(range(1, _LONGEST), True, key=lambda tokens: not fits(tokens))


def _parse_dtype(dtype: torch.dtype | str | None) -> torch.dtype | None:
    parsed = None if dtype == "auto" else getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if parsed is not None and not (isinstance(parsed, torch.dtype) and parsed.is_floating_point):
        raise ValueError(f"dtype must be a floating-point type such as 'bfloat16', not {dtype!r}.")
    return parsed
