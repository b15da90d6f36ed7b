"""The public ways of using a cache, in a seeded random order, beside changes to the model.

Each result must match a fresh stock run, or be a refusal that leaves the cache as it was.
"""

import copy
import random

import pytest
import torch

from kvoffload import KVOffloadError, OffloadedCache, ResidentCache
from tests.models import VOCAB, as_prompt, assert_close, offloading, run, tiny_model, tiny_tokenizer

ARGUMENTS = [
    {},
    {},
    {"num_beams": 2},
    {"do_sample": True, "num_return_sequences": 2},
    {"prompt_lookup_num_tokens": 3},
    {"prefill_chunk_size": 9},
    {"tokenizer": tiny_tokenizer(), "stop_strings": ["ab"]},
    {"output_hidden_states": True},
    {"repetition_penalty": 1.3},
    {"temperature": -1.0, "do_sample": True},
    {"max_new_tokenz": 1},
]


class User:
    def __init__(self, family, kind, seed, folder):
        self.random, self.path = random.Random(seed), folder / "kv"
        self.model = model = tiny_model(family)
        self.cache = {
            "resident": lambda: ResidentCache(model),
            "fixed": lambda: ResidentCache(model, max_cache_len=150),
            "tight": lambda: OffloadedCache(model, budget=250_000),
            "disk": lambda: OffloadedCache(model, budget=60_000, offload_folder=folder),
        }[kind]()
        self.held = []  # The ids of the cache's first row.
        self.is_mixed = False  # Whether some of its KV is edited or an earlier model's.
        self.is_edited = False
        self.saved, self.forks, self.hook = None, [], None
        self.num_reused = self.num_refused = 0

    def tokens(self, most):
        return [self.random.randrange(3, VOCAB) for _ in range(self.random.randint(1, most))]

    def contents(self):
        layers = [layer for layer in self.cache.layers if getattr(layer, "keys", None) is not None]
        return self.cache.batch_size, int(self.cache.get_seq_length()), [layer.keys.tolist() for layer in layers]

    def attempt(self, call):
        before = self.contents()
        try:
            return call() or True
        except (KVOffloadError, ValueError):
            assert self.contents() == before
            self.num_refused += 1

    def generate(self, only_new=False):
        kept = (
            len(self.held) if only_new else self.random.choice([len(self.held), self.random.randint(0, len(self.held))])
        )
        ids = self.held[:kept] + self.tokens(self.random.choice([5, 40, 40, 300]))
        whole, arguments = as_prompt(torch.tensor([ids])), {} if only_new else self.random.choice(ARGUMENTS)
        inputs = whole | {"input_ids": whole["input_ids"][:, kept:]} if only_new else whole
        is_stock = not self.is_edited and self.random.random() < 0.5
        generate = self.model.generate if is_stock else offloading(self.model)
        if is_stock and len(ids) > 100:  # It checks the room for the prompt, and then for each token as it comes.
            generate = offloading(self.model)
        if actual := self.attempt(lambda: run(generate, inputs, 3, cache=self.cache, **arguments)):
            expected = run(self.model.generate, whole, 3, **arguments)
            assert actual.sequences.tolist() == expected.sequences[:, kept if only_new else 0 :].tolist()
            assert_close(torch.stack(actual.logits), torch.stack(expected.logits))
            self.num_reused += self.cache.stats().reused_tokens > 0
            self.held, self.is_mixed, self.is_edited = expected.sequences[0, :-1].tolist(), False, False
            if self.cache.batch_size > 1:
                self.cache.batch_select_indices(torch.tensor([0]))
                self.held = self.cache.transcript.marks[0, :, 0].tolist()

    def continue_with_new_ids(self):
        if not self.is_edited:
            self.generate(only_new=True)

    def forward(self):
        if self.is_mixed:  # A forward pass goes on from whatever is cached, as with any cache.
            return
        new = self.tokens(self.random.choice([1, 30, 300]))
        if output := self.attempt(lambda: self.model(torch.tensor([new]), cache=self.cache)):
            self.held = self.held + new
            assert_close(output.logits, self.model(torch.tensor([self.held])).logits[:, -len(new) :])

    def crop(self):
        count = self.random.randint(0, len(self.held) + 1)
        if not self.cache.has_state and self.attempt(lambda: self.cache.crop(-count)):
            self.held = self.held[: len(self.held) - count]

    def fork(self):
        self.forks.append((copy.deepcopy(self.cache), self.held, self.is_mixed, self.is_edited))

    def go_back_to_a_fork(self):
        if self.forks:
            self.cache, self.held, self.is_mixed, self.is_edited = self.forks.pop(0)

    def edit(self):
        if self.held:
            self.cache.layers[-1].values.mul_(0.5)
            self.is_mixed = self.is_edited = True

    def save(self):
        self.cache.save(self.path)
        self.saved = self.held, self.is_mixed, self.is_edited

    def load(self):
        if self.saved and self.attempt(lambda: self.cache.load(self.path)):
            self.held, self.is_mixed, self.is_edited = self.saved

    def change_the_model(self):
        layer, table = self.model.model.layers[self.random.randrange(2)], self.model.get_input_embeddings().weight.data
        change = self.random.choice(["hook", "weight", "embeddings"])
        if change == "weight":
            layer.mlp.down_proj.weight.data.mul_(-1)
        elif change == "embeddings":
            pair = (self.held or [3])[len(self.held) // 2], self.random.randrange(3, VOCAB)
            table[list(pair)] = table[list(pair[::-1])]
        elif self.hook is None:
            self.hook = layer.register_forward_hook(lambda layer, args, hidden: hidden + hidden.roll(1, -1))
        else:
            self.hook = self.hook.remove()
        self.is_mixed = True
        self.forks = [(cache, held, True, is_edited) for cache, held, _, is_edited in self.forks]
        self.saved = self.saved and (self.saved[0], True, self.saved[2])


ACTIONS = [*["generate"] * 4, "continue_with_new_ids", "forward", "crop", "fork", "go_back_to_a_fork", "edit"]
ACTIONS += ["save", "load", "change_the_model"]


def act(family, kind, seed, folder, steps=40):
    user = User(family, kind, seed, folder)
    for _ in range(steps):
        getattr(user, user.random.choice(ACTIONS))()
        assert user.cache.get_seq_length() == len(user.held)
    return user


@pytest.mark.parametrize("family", ["llama", "gemma3_text", "qwen3_5_text"])
def test_any_order_of_calls(family, tmp_path):
    users = [act(family, kind, seed, tmp_path) for seed, kind in enumerate(["resident", "fixed", "tight", "disk"])]
    assert sum(user.num_reused for user in users) >= 8
    assert sum(user.num_refused for user in users) >= 8
