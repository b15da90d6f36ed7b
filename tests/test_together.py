"""Stores, folders, drafts, batches, scores and interrupts, crossed in a seeded random order.

Each result must match a fresh stock run, within the budget, and with the reuse that the docs promise.
"""

import functools
import random
import re
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
import torch
from transformers.generation import BaseStreamer

import kvoffload
from kvoffload import BudgetError, OffloadedCache, PrefixStore
from tests.models import VOCAB, assert_close, on_gpus, tiny_model, tiny_tokenizer
from tests.test_sparse import _SETTINGS, small

_CHANGES = {
    "gemma3_text": {"layer_types": ["sliding_attention", "full_attention"]},
    "qwen3_5_text": {"layer_types": ["linear_attention", "full_attention"]},
}
MODES = [
    *[{}] * 4,
    {"num_beams": 2},
    {"do_sample": True},
    {"do_sample": True, "num_return_sequences": 2},
    {"tokenizer": tiny_tokenizer(), "stop_strings": ["a", "e", "i"]},
    {"prefill_chunk_size": 37},
    {"repetition_penalty": 1.3},
]
_TOO_SMALL = "no room for drafting|needs at least|state cannot be offloaded"
DOCUMENT, LONGEST_QUESTION = 150, 30
# The furthest that a checkpoint lies before the end of a document that has been asked about once.
BEFORE_THE_END = 96 + 16


def toy(family, is_guessable):
    """Where attention counts for less, more drafts are right."""
    model = (
        small(family) if family in _SETTINGS else tiny_model(family, num_hidden_layers=2, **_CHANGES.get(family, {}))
    )
    for name, weight in model.named_parameters():
        if is_guessable and name.endswith("self_attn.o_proj.weight"):
            weight.data *= 0.03
    return model


class Streamed(BaseStreamer):
    def __init__(self):
        self.tokens, self.has_ended = [], False

    def put(self, value):
        self.tokens += value.flatten().tolist()

    def end(self):
        self.has_ended = True


class User:
    """`kind` is "cache", "store" or "enable". `room` is the device's budget, in documents."""

    def __init__(self, family, kind, seed, folder, *, room=2.5, has_disk=True, kv_dtype=None, gpus=()):
        self.random, self.kind, self.folder, self.kv_dtype = random.Random(seed), kind, folder, kv_dtype
        self.reference = toy(family, is_guessable := self.random.random() < 0.4)
        self.model = on_gpus(self.reference, gpus) if gpus else toy(family, is_guessable)
        self.moves_padding = family in ("llama", "deepseek_v3")
        self.documents = [self.tokens(DOCUMENT, DOCUMENT) for _ in range(3)]
        with OffloadedCache(self.reference) as cache:
            kvoffload.generate(self.reference, torch.tensor(self.documents[:1]), cache=cache, max_new_tokens=1)
            one = cache.stats().device_bytes["cpu"]
        self.budget = dict.fromkeys(gpus or ["cpu"], int(room * one)) | ({"cpu": 12 * one} if gpus else {})
        self.has_disk, self.disk_budget = has_disk, 400 * one
        self.last, self.read, self.forks, self.counts, self.log = self.documents[0], set(), [], Counter(), []
        self.cache, self.countdown = self.open(), None
        for layer in (*self.model.model.layers, self.model.lm_head):
            layer.register_forward_pre_hook(self.in_a_layer)

    def open(self):
        folder, options = self.folder / "kv" if self.has_disk else None, {"kv_dtype": self.kv_dtype}
        if self.kind == "cache":
            return OffloadedCache(self.model, budget=self.budget, offload_folder=folder and self.folder, **options)
        budget = self.budget | ({"disk": self.disk_budget} if folder else {})
        opener = kvoffload.enable if self.kind == "enable" else PrefixStore
        return opener(self.model, budget=budget, folder=folder, **options)

    def tokens(self, least, most):
        return [self.random.randrange(3, VOCAB) for _ in range(self.random.randint(least, most))]

    def in_a_layer(self, layer, args):
        if layer is self.model.lm_head:
            self.check_budget()
        if self.countdown is not None:
            self.countdown -= 1
            if not self.countdown:
                raise KeyboardInterrupt

    def check_budget(self):
        stats = self.cache.stats()
        for device, size in stats.device_bytes.items():
            assert size <= self.budget[torch.device(device).index if device != "cpu" else device], device
        assert stats.pinned_bytes <= self.budget["cpu"]
        assert stats.disk_bytes <= self.disk_budget * self.has_disk

    def prompt(self, num_rows=1):
        """Questions about one document, or the next turn. Also returns the document, if it can be shared."""
        document = self.random.randrange(len(self.documents))
        if num_rows == 1 and self.random.random() < 0.3 and len(self.last) < 2 * DOCUMENT:
            rows, document = [self.last[: len(self.last) - self.random.choice([0, 0, 3])] + self.tokens(0, 9)], None
        else:
            rows = [self.documents[document] + self.tokens(1, LONGEST_QUESTION) for _ in range(num_rows)]
        ids = torch.tensor([[0] * (max(map(len, rows)) - len(row)) + row for row in rows])
        mask = (ids != 0).cumsum(dim=1).clamp_max(1)
        return ids, mask, document if mask.all() or self.moves_padding else None

    def attempt(self, call, document):
        """Returns `None` after an interrupt, or a refusal that the docs allow."""
        self.countdown = self.random.choice([None] * 4 + [self.random.randint(1, self.random.choice([6, 40]))])
        self.log[-1] += f" document {document}, interrupt at {self.countdown}"
        is_inside, is_threaded = self.random.random() < 0.3, self.random.random() < 0.2

        def called():
            with torch.no_grad(), torch.inference_mode(is_inside):
                torch.manual_seed(1)
                return call()

        was_read, result = document in self.read, None
        if self.kind == "cache" or not self.has_disk:
            self.read.clear()
        try:
            with ThreadPoolExecutor(1) as pool:
                result = pool.submit(called).result() if is_threaded and self.model.device.type == "cpu" else called()
        except KeyboardInterrupt:
            self.counts["interrupted"] += 1
        except (BudgetError, ValueError) as error:
            is_for_room = isinstance(error, BudgetError) and (not self.has_disk or re.search(_TOO_SMALL, str(error)))
            if not (is_for_room or "draft=True cannot work here" in str(error)):
                raise
            self.counts["refused"] += 1
            self.log[-1] += f" refused: {error}"
        self.countdown = None
        self.check_budget()
        if result is not None:
            self.counts["reused"] += self.cache.stats().reused_tokens > 0
            self.log[-1] += f" reused {self.cache.stats().reused_tokens}"
            if was_read and self.has_disk:
                assert self.cache.stats().reused_tokens >= DOCUMENT - BEFORE_THE_END
            self.read |= {document} - {None}
        if self.kind != "cache":
            self.cache.flush()
        return result

    def call(self, ids, mask, **arguments):
        inputs = {"input_ids": ids.to(self.model.device), "attention_mask": mask.to(self.model.device)}
        if self.kind == "enable":
            return functools.partial(self.model.generate, **inputs, **arguments)
        return functools.partial(kvoffload.generate, self.model, **inputs, cache=self.cache, **arguments)

    def generate(self, num_rows=1):
        (ids, mask, document), mode = self.prompt(num_rows), self.random.choice(MODES)
        draft = self.random.choice(["auto", False] + [True] * 2 * ("num_beams" not in mode))
        mode = mode | {"max_new_tokens": self.random.choice([1, 4, 18])}
        self.log[-1] += f" {list(ids.shape)} draft={draft} { {k: v for k, v in mode.items() if k != 'tokenizer'} }"
        mode |= {"output_logits": True, "return_dict_in_generate": True}
        streamer = Streamed() if num_rows == 1 and not mode.keys() & {"num_beams", "num_return_sequences"} else None
        if (actual := self.attempt(self.call(ids, mask, draft=draft, streamer=streamer, **mode), document)) is None:
            return
        self.counts["compared"] += 1
        self.counts["drafted"] += draft is True and 0 < self.cache.stats().passes < len(actual.logits) - 1
        self.last = actual.sequences[0].tolist() if mask.all() else self.last
        assert streamer is None or (streamer.tokens, streamer.has_ended) == (self.last, True)
        if self.kind == "cache" and "num_beams" not in mode:
            assert self.cache.get_seq_length() == actual.sequences.shape[1] - 1
        torch.manual_seed(1)
        expected = self.reference.generate(ids, attention_mask=mask, **mode | {"prefill_chunk_size": None})
        if self.kv_dtype or self.model.device.type != "cpu":  # Later tokens may differ.
            assert_close(actual.logits[0], expected.logits[0], 0.15 if self.kv_dtype else 2e-4)
        if not self.kv_dtype and (self.model.device.type == "cpu" or "do_sample" not in mode):
            assert actual.sequences.tolist() == expected.sequences.tolist()
            assert_close(torch.stack(actual.logits), torch.stack(expected.logits))

    def batch(self):
        self.generate(num_rows=2)

    def only_read(self):
        (ids, mask, document), streamer = self.prompt(), Streamed()
        if (actual := self.attempt(self.call(ids, mask, max_new_tokens=0, streamer=streamer), document)) is not None:
            assert actual.tolist() == ids.tolist() == [streamer.tokens]
            assert streamer.has_ended

    def score(self):
        (ids, mask, document), last = self.prompt(self.random.choice([1, 1, 2])), self.random.choice([1, 5, None])
        self.log[-1] += f" {list(ids.shape)} last={last}"
        given = {"attention_mask": mask.to(self.model.device), "cache": self.cache, "last": last}
        call = functools.partial(kvoffload.score, self.model, ids.to(self.model.device), **given)
        if (actual := self.attempt(call, document if last else None)) is None:
            return
        self.counts["compared"] += 1
        for scores, row, is_text in zip(actual, ids, mask.bool(), strict=True):
            text = row[is_text]
            expected = self.reference(text[None]).logits[0, :-1].log_softmax(1).gather(1, text[1:, None])[:, 0]
            count = last or len(expected)
            assert_close(scores[-count:], expected[-count:], 0.3 if self.kv_dtype else 1e-3)

    def restart(self):
        if self.kind == "cache":
            self.cache.save(self.folder / "saved")
        self.cache.close()
        assert not any(self.cache.stats().device_bytes.values())
        self.cache = self.open()
        if self.kind == "cache":
            with suppress(*[BudgetError] * (not self.has_disk)):  # In a file, rows share no KV.
                self.cache.load(self.folder / "saved")
        self.check_budget()

    def fork(self):
        if self.kind == "cache":
            self.forks.append((self.cache.fork(), set(self.read)))
            if len(self.forks) > 1 or self.random.random() < 0.3:
                self.cache, self.read = self.forks.pop(0)

    def act(self, steps):
        with ExitStack() as stack:
            stack.callback(lambda: self.cache.close())
            for _ in range(steps):
                self.log.append(action := self.random.choice(ACTIONS))
                getattr(self, action)()
        return self.counts


ACTIONS = [*["generate"] * 6, "batch", "batch", "only_read", "score", "score", "restart", "fork"]


@pytest.mark.parametrize(
    ("family", "kind", "options"),
    [
        ("llama", "enable", {"room": 1.2}),
        ("llama", "cache", {"room": 0.6, "kv_dtype": "int8"}),
        ("gemma3_text", "store", {"room": 2}),
        ("qwen3_5_text", "cache", {"room": 1.2}),
        ("deepseek_v3", "store", {"room": 5, "has_disk": False}),
        ("qwen4_text", "store", {}),
        ("llama4_text", "cache", {}),
    ],
)
def test_features_in_any_order(family, kind, options, tmp_path):
    counts = User(family, kind, 3, tmp_path, **options).act(12)
    assert counts["compared"] >= 4
    assert counts["reused"]
