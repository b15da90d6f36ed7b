"""Divides a model's layers over GPUs so that its KV and activations fit beside the weights."""

import bisect
import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from transformers import PreTrainedModel

from device_maps import footprint, placement
from device_maps.context import context_length
from device_maps.errors import UnsupportedModelError
from device_maps.memory import headroom
from device_maps.parts import Parts
from device_maps.plans import DevicePlan, Plan
from device_maps.weights import Weights

Device = int | str
"""A GPU's index, `"cpu"` or `"disk"`."""
Spans = dict[Device, range]
"""The layers of each device that computes."""

# About how much slower a decoding step reads a byte over PCIe 4 than from a consumer GPU's own memory.
_LINK_COST = 40
# Copies of the token ids, the mask and the positions in `generate`.
_BOOKKEEPING_BYTES = 4 * 8
_LONGEST = 1 << 32


class _Stage(NamedTuple):
    plan: DevicePlan
    offloaded: int
    missing: int
    """Bytes that the device lacks for these layers to run at all."""


class Division:
    """One model on one machine: how its layers are best divided at a length, and what memory that lacks."""

    def __init__(
        self, model: PreTrainedModel, parts: Parts, capacities: dict[Device, int], batch_size: int, kv_dtype: str | None
    ) -> None:
        self._parts, self._capacities, self._batch_size, self._kv_dtype = parts, capacities, batch_size, kv_dtype
        self._dtype, self._itemsize = str(model.dtype).removeprefix("torch."), model.dtype.itemsize
        if not hasattr(model.config.get_text_config(decoder=True), "num_hidden_layers"):
            raise UnsupportedModelError(
                f"{type(model).__name__}'s config does not list its layers, so its KV cannot be planned by layer. "
                "Use device_map='balanced'."
            )
        self._caches = footprint.layer_caches(model.config, self._itemsize, kv_dtype)
        if len(self._caches) != len(parts.layers):
            raise UnsupportedModelError(
                f"{type(model).__name__} has {len(parts.layers)} layers and {len(self._caches)} cache layers, "
                "so its KV cannot be planned by layer. Use device_map='balanced'."
            )
        gpus: list[Device] = [*sorted(device for device in capacities if isinstance(device, int))]
        self._devices, self._on_gpu = gpus or ["cpu"], bool(gpus)
        self._activation_bytes = footprint.activation_bytes(model.config, self._itemsize)
        self._unchunked_activation_bytes = footprint.activation_bytes(model.config, self._itemsize, merges=False)
        # The model's own logits, and generate's fp32 copies of them.
        self._logit_bytes = model.config.get_text_config(decoder=True).vocab_size * (self._itemsize + 8)
        self._selection_bytes = footprint.selection_bytes(model.config, self._itemsize)
        self.context_length = context_length(model.config)
        self.weights = self._weights(range(len(parts.layers)))

    def plan(self, spans: Spans, tokens: int) -> Plan:
        stages = self._stages(spans, tokens)
        rooms = [(s.plan.capacity - s.plan.weights - s.plan.workspace, s.plan.budget) for s in stages]
        per_token = self._activation_bytes + self._selection_bytes[0] * tokens
        chunk = footprint.chunk_tokens(rooms, per_token, tokens, self._batch_size, on_gpu=self._on_gpu)
        devices = [stage.plan for stage in self._stages(spans, tokens, chunk)]
        on_disk = self._beyond_host(stages)
        on_host = sum(stage.offloaded for stage in stages) - on_disk
        resident = self.weights.read + sum(device.kv for device in devices)
        reads = {"gpu": resident, "cpu": on_host} if self._on_gpu else {"cpu": resident}
        max_tokens = {"cpu": self.longest(spans, uses_disk=False)}
        if self._on_gpu:
            devices.append(DevicePlan("cpu", self._capacities["cpu"], 0, 0, 0, on_host, 0, 0, self._host_budget()))
            on_gpus = self._longest(lambda n: not any(s.offloaded or s.missing for s in self._stages(spans, n)))
            max_tokens = {"gpu": on_gpus, **max_tokens}
        if (disk := self._capacities.get("disk")) is not None:
            devices.append(DevicePlan("disk", disk, 0, 0, 0, on_disk, 0, 0, disk))
            max_tokens["disk"] = self.longest(spans)
        return Plan(
            tokens,
            self._batch_size,
            self._dtype,
            self._device_map(devices),
            devices,
            chunk,
            max_tokens,
            context_length=self.context_length,
            kv_dtype=self._kv_dtype,
            read_bytes={tier: size for tier, size in (reads | {"disk": on_disk}).items() if size},
        )

    def divide(self, tokens: int) -> Spans:
        """Consecutive layers for each device, such that the slowest stage of a decoding step is the fastest."""
        count = len(self._caches)

        @functools.cache
        def costs(capacity: int, first: int, end: int) -> tuple[int, int]:
            alike = next(device for device in self._devices if self._capacities[device] == capacity)
            stage = self._stage(alike, range(first, end), tokens)
            return stage.missing, stage.plan.weights + stage.plan.kv + _LINK_COST * stage.offloaded

        @functools.cache
        def best(index: int, first: int) -> tuple[tuple[float, float], tuple[tuple[Device, range], ...]]:
            if first == count or index == len(self._devices):
                return (0 if first == count else math.inf, 0), ()
            device, options = self._devices[index], [best(index + 1, first)]
            for end in range(first + 1, count + 1):
                (missing, slowest), rest = best(index + 1, end)
                if missing < math.inf:
                    lacks, cost = costs(self._capacities[device], first, end)
                    options.append(((missing + lacks, max(slowest, cost)), ((device, range(first, end)), *rest)))
            return min(options, key=lambda option: option[0])

        return dict(best(0, 0)[1])

    def fits(self, tokens: int) -> bool:
        room = sum(self._capacities[device] for device in self._devices)
        return self.weights.held + self.weights.growth < room and not self.missing(self.divide(tokens), tokens)

    def missing(self, spans: Spans, tokens: int, *, uses_disk: bool = True) -> dict[str, int]:
        """The bytes that each kind of memory lacks."""
        stages = self._stages(spans, tokens)
        missing = {"GPU memory": 0, "host memory": 0, "disk space": 0}
        missing["GPU memory" if self._on_gpu else "host memory"] = sum(stage.missing for stage in stages)
        if uses_disk and "disk" in self._capacities:
            missing["disk space"] = self._beyond_host(stages) - self._capacities["disk"]
        else:
            missing["host memory"] += self._beyond_host(stages)
        return {tier: size for tier, size in missing.items() if size > 0}

    def longest(self, spans: Spans, *, uses_disk: bool = True) -> int | None:
        return self._longest(lambda tokens: not self.missing(spans, tokens, uses_disk=uses_disk))

    def _longest(self, fits: Callable[[int], bool]) -> int | None:
        most = self.context_length or _LONGEST
        if fits(most):
            return self.context_length
        return bisect.bisect_left(range(1, most), True, key=lambda tokens: not fits(tokens))

    def _weights(self, layers: range) -> Weights:
        parts = self._parts.layers[layers.start : layers.stop]
        parts += [self._parts.first] * (layers.start == 0) + [self._parts.last] * (layers.stop == len(self._caches))
        return Weights.total(part.weights for part in parts)

    def _stages(self, spans: Spans, tokens: int, chunk: int = footprint.SMALLEST_CHUNK) -> list[_Stage]:
        return [self._stage(device, layers, tokens, chunk) for device, layers in spans.items()]

    def _stage(self, device: Device, layers: range, tokens: int, chunk: int = footprint.SMALLEST_CHUNK) -> _Stage:
        rows, caches = self._batch_size, self._caches[layers.start : layers.stop]
        is_first, is_last = layers.start == 0, layers.stop == len(self._caches)
        capacity, weights = self._capacities[device], self._weights(layers)
        workspace = weights.scratch + weights.growth
        per_pair, per_context = self._selection_bytes
        per_context += is_first * _BOOKKEEPING_BYTES
        fixed = rows * (tokens * per_context + (is_first or is_last) * self._logit_bytes)
        chunk = min(chunk, tokens)
        expanded = max(0, min(tokens, footprint.EXPANDED_TOKENS) - chunk)  # Beyond those that a chunk counts.
        fixed += rows * expanded * max(cache.expanded_bytes for cache in caches)
        windows = [cache.window for cache in caches if cache.window and cache.window < tokens]
        per_token = self._activation_bytes if chunk < tokens else self._unchunked_activation_bytes
        activations = fixed + rows * chunk * (per_token + per_pair * tokens)
        activations += footprint.window_mask_bytes(max(windows), chunk, self._itemsize) if windows else 0
        free = capacity - weights.held - workspace
        needed = fixed + rows * footprint.SMALLEST_CHUNK * (2 * self._activation_bytes + per_pair * tokens)
        budget = free - max(headroom(max(free, 0)) + fixed, needed)

        state = rows * sum(cache.state_bytes for cache in caches)
        state += sum(placement.window_bytes(tokens, rows * cache.index_bytes) for cache in caches if cache.index_bytes)
        growing = [(cache.window, rows * cache.token_bytes) for cache in caches if cache.token_bytes]
        widest = max((size for _, size in growing), default=0)
        smallest = state + placement.smallest_limit(len(caches), widest)
        kv, staging, offloaded = _fill(max(budget, smallest), state, growing, tokens, spills=self._on_gpu)
        stage = DevicePlan(
            device, capacity, layers.start, len(layers), weights.held, kv, staging, activations, budget, workspace
        )
        if budget >= smallest:
            return _Stage(stage, offloaded, 0)
        # Up to half of what is added goes to the headroom.
        wanted = max(needed + smallest, smallest + fixed + min(smallest + fixed, 1 << 30))
        return _Stage(stage, offloaded, max(wanted - free, 1))

    def _host_budget(self) -> int:
        return self._capacities["cpu"] - headroom(self._capacities["cpu"], computes=False) if self._on_gpu else 0

    def _beyond_host(self, stages: list[_Stage]) -> int:
        """The KV that host memory has no room for."""
        offloaded = sum(stage.offloaded for stage in stages)
        pinned = sum(placement.host_bytes(stage.offloaded) for stage in stages)
        return min(offloaded, max(0, pinned - self._host_budget()))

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
    staging = spills * placement.staging_bytes(budget - state, max(size for _, size in layers))
    needs = [placement.window_bytes(window, size) if window else placement.UNLIMITED for window, size in layers]
    share = placement.fair_share(budget - staging - state, needs, spills=spills)
    resident = offloaded = 0
    for window, size in layers:
        wanted = min(tokens, placement.with_spare(window) if window else tokens) * size
        room = share - spills * placement.block_bytes(share, size)
        resident += wanted if wanted <= room else share
        offloaded += max(0, wanted - room)
    return state + resident, staging if offloaded else 0, offloaded
