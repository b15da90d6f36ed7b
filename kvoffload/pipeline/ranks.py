"""All that the other packages know of the processes that run a model together."""

import enum
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from transformers import GenerationConfig, PreTrainedModel

from device_maps import compat
from kvoffload.hf.cache import BlockCache
from kvoffload.hf.wrappers import Wrappers
from kvoffload.pipeline import decoding
from kvoffload.pipeline.stage import forward_stage, local_layers, stage_of

Room = tuple[int, int | None]
"""A device's free bytes, and its budget if it has one."""


class Feature(enum.Enum):
    """What some ways of sharing a model between processes rule out."""

    DRAFTING = enum.auto()
    SCORING = enum.auto()
    MOVED_PADDING = enum.auto()
    OFFLOADED_ASSISTANT = enum.auto()


class Ranks:
    """One process, or several that each run every layer on their own heads."""

    def __init__(self, model: PreTrainedModel) -> None:
        self._model = model

    def own_layers(self) -> range | None:
        """The layers that this process runs, if not all."""
        return None

    def allows(self, feature: Feature) -> bool:
        # Each rank would time its own drafts, and so take other steps than the rest.
        return feature is not Feature.DRAFTING or compat.tensor_parallel_group(self._model) is None

    def rooms_in_turn(self, own: list[Room]) -> list[Room]:
        """Those of all the devices that a chunk passes through, given this process's."""
        return own

    def least(self, value: int) -> int:
        """Waits for every rank's `value` and returns the smallest, so that all decide alike."""
        if (group := compat.tensor_parallel_group(self._model)) is None:
            return value
        values = torch.tensor(int(value), device=self._model.device)
        torch.distributed.all_reduce(values, torch.distributed.ReduceOp.MIN, group)
        return int(values)

    def install(self, wrappers: Wrappers) -> None:
        """Wraps the model's methods that must work across the ranks."""

    @contextmanager
    def generating(self, cache: BlockCache, config: GenerationConfig, arguments: dict[str, Any]) -> Iterator[None]:
        """Around a call of `generate`, whose `arguments` it may change."""
        yield


class PipelineRanks(Ranks):
    """Processes that each run some of the layers, as `pp_size` loads them."""

    def own_layers(self) -> range:
        return local_layers(self._model)

    def allows(self, feature: Feature) -> bool:
        return False

    def rooms_in_turn(self, own: list[Room]) -> list[Room]:
        return own * compat.pipeline_stage(self._model).pp_size

    def least(self, value: int) -> int:
        with (channel := stage_of(self._model).channel).open():
            return super().least(channel.least(int(value)))

    def install(self, wrappers: Wrappers) -> None:
        wrappers.wrap(self._model, "forward", forward_stage)

    @contextmanager
    def generating(self, cache: BlockCache, config: GenerationConfig, arguments: dict[str, Any]) -> Iterator[None]:
        with decoding.across_ranks(cache, config, arguments):
            yield


def ranks_of(model: PreTrainedModel) -> Ranks:
    return Ranks(model) if compat.pipeline_stage(model) is None else PipelineRanks(model)
