"""Chooses tokens on the last rank of a pipeline, a group of rows at a time, and tells the other ranks."""

import copy
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, RepetitionPenaltyLogitsProcessor

from device_maps import compat
from kvoffload.pipeline.channel import Channel


class Sampler:
    """Gives the tokens that `generate`'s own loop would, also from the same seed."""

    def __init__(
        self, channel: Channel, ids: Tensor, processors: Any, criteria: Any, config: GenerationConfig, streamer: Any
    ) -> None:
        self.ids = ids
        self.final_length: int | None = None
        """Known once every row has stopped."""
        self._channel, self._streamer = channel, streamer
        self._processors, self._criteria, self._config = processors, criteria, config
        self._known_rows = len(ids)
        """How many rows have their token in the last column of `ids`."""
        self._is_running = ids.new_ones(len(ids), dtype=torch.bool)
        self._pads = any(hasattr(criterion, "eos_token_id") for criterion in criteria)
        self._noise = torch.empty(0)
        wanted = {"scores": config.output_scores, "logits": config.output_logits}
        self._records: dict[str, list[Tensor]] = {
            name: [] for name, is_wanted in wanted.items() if is_wanted and config.return_dict_in_generate
        }

    def choose(self, rows: slice, logits: Tensor | None) -> None:
        """Takes the output of a forward pass, which has logits only on the last rank."""
        if logits is None or self.final_length is not None:
            return
        logits = logits[:, -1].to(self.ids.device, torch.float32, copy=True)
        processors: Callable[..., Tensor] = LogitsProcessorList(
            _for_rows(processor, rows) for processor in self._processors
        )
        scores = processors(self.ids[rows, :-1] if rows.start else self.ids[rows], logits)
        for name, steps in self._records.items():
            if not rows.start:
                steps.append(logits.new_empty(len(self.ids), logits.shape[1]))
            steps[-1][rows] = scores if name == "scores" else logits
        tokens = (self._draw(rows, scores) if self._config.do_sample else scores).argmax(dim=-1)
        if self._pads:
            tokens = tokens.where(self._is_running[rows], compat.pad_token(self._config).to(tokens.device))
        self._accept(tokens)
        if rows.stop == len(self.ids):
            self._is_running &= ~self._criteria(self.ids, tuple(self._records.get("scores", ())) or None)
        message = torch.cat((tokens, self._is_running.any().view(1))).cpu()
        self._note_end(self._channel.from_last(message, wait=False))

    def ids_of(self, rows: slice, length: int) -> Tensor:
        """Waits until these rows have `length` tokens."""
        while (self.ids.shape[1], self._known_rows) < (length, rows.stop):
            message = self._channel.from_last(None)
            self._accept(message[:-1].to(self.ids.device))
            self._note_end(message)
        return self.ids[rows, :length]

    def records(self) -> dict[str, tuple[Tensor, ...]]:
        """The scores and logits of each step, if they were asked for."""
        return {
            name: self._channel.from_last(torch.stack(steps) if steps else None, self.ids.device).unbind()
            for name, steps in self._records.items()
        }

    def _draw(self, rows: slice, scores: Tensor) -> Tensor:
        # `multinomial` divides by such noise too. Drawn for all rows at once, it is the same noise.
        if not rows.start:
            self._noise = scores.new_empty(len(self.ids), scores.shape[1]).exponential_()
        probabilities = scores.softmax(dim=-1)
        if probabilities.isnan().any():
            raise ValueError("Cannot sample: the scores contain NaN, or a logits processor has ruled out every token.")
        return probabilities / self._noise[rows]

    def _accept(self, tokens: Tensor) -> None:
        if self._known_rows == len(self.ids):
            self.ids, self._known_rows = torch.nn.functional.pad(self.ids, (0, 1)), 0
        self.ids[self._known_rows : self._known_rows + len(tokens), -1] = tokens
        self._known_rows += len(tokens)
        if self._known_rows == len(self.ids) and self._streamer is not None:
            self._streamer.put(self.ids[:, -1].cpu())

    def _note_end(self, message: Tensor) -> None:
        if not message[-1]:
            self.final_length = self.ids.shape[1]


def _for_rows(processor: Any, rows: slice) -> Any:
    """The repetition penalty knows how much padding each row has."""
    if type(processor) is RepetitionPenaltyLogitsProcessor and isinstance(processor.prompt_ignore_length, Tensor):
        processor = copy.copy(processor)
        processor.prompt_ignore_length = processor.prompt_ignore_length[rows]
    return processor
