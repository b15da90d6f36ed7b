"""Turns the decoder's output for each chunk of a prompt into log-probabilities, a few tokens at a time."""

import copy
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache
from transformers.utils import ModelOutput

from kvoffload.generation.schedule import Phase
from kvoffload.hf.model import ModelView

# Logits for a whole chunk would be many times the size of its other activations.
_LOGIT_BYTES = 64 << 20


class Replay(DynamicCache):
    """Passed to a model as its cache, this makes the decoder return `output`, so that only the head runs.

    The head is more than one module: families scale and cap their logits in their own `forward`.
    """

    def __init__(self, view: ModelView, output: ModelOutput) -> None:
        super().__init__(config=view.model.config)
        self.output = output


class Scores:
    """The log-probabilities of `targets`, which are the last tokens of a prompt."""

    def __init__(self, targets: Tensor) -> None:
        self._targets = targets
        self.values = torch.zeros(targets.shape, dtype=torch.float32, device=targets.device)
        self.num_outputs = targets.shape[1] + 1
        """How many of the prompt's last tokens must be computed, whatever the cache holds."""

    def add(self, view: ModelView, output: ModelOutput, phase: Phase, tokens_after: int) -> None:
        """`output` is for the rows of `phase`, and ends `tokens_after` tokens before the prompt does."""
        name = "logits" if "logits" in output else "last_hidden_state"
        states, sources = output[name], [phase.rows.index(leader) for leader in phase.leaders]
        first = self.num_outputs - tokens_after - states.shape[1]  # The target that the first state predicts.
        end = min(first + states.shape[1], self._targets.shape[1])
        step = max(1, _LOGIT_BYTES // (4 * len(states) * view.config.vocab_size))
        for start in range(max(first, 0), end, step):
            columns = slice(start, min(start + step, end))
            logits = states[:, columns.start - first : columns.stop - first]
            if name != "logits":
                logits = self._head(view, output, logits)
            logs, targets = logits.log_softmax(dim=2, dtype=torch.float32), self._targets[:, columns].to(logits.device)
            for row, source in enumerate(sources):
                self.values[row, columns] = logs[source].gather(1, targets[row, :, None])[:, 0]

    def _head(self, view: ModelView, output: ModelOutput, states: Tensor) -> Any:
        part = copy.copy(output)
        part["last_hidden_state"] = states
        ids = self._targets.new_zeros(states.shape[:2])
        return view.model(input_ids=ids, cache=Replay(view, part), return_dict=True).logits
