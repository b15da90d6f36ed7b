"""A family of forks that all write, crop and change rows: each keeps its own bits, within its own budget."""

import os
import random

import pytest
import torch

from kvoffload.transfer.link import gather_rows, wait_until_written
from tests.models import tiny_model
from tests.test_promises import stores_of


class Member:
    """A sequence of two layers, beside the keys that it should hold."""

    def __init__(self, model, budget, pool_or_folder, window):
        self.ledger, self.stores = stores_of(model, budget, pool_or_folder, windows=(window, None))
        self.keys = torch.zeros(1, 2, 0, 16)

    def append(self, count, device):
        new = torch.randn(len(self.keys), 2, count, 16)
        self.keys = torch.cat((self.keys, new), dim=2)
        for store in self.stores:
            store.append(new.to(device), new.to(device))

    def check(self):
        for store in self.stores:
            position = store.window_start(store.length)
            for piece in store.pieces(position):
                if piece.origin is not None:
                    wait_until_written(piece)
                records = piece.on_disk.map(piece.records) if piece.on_disk else piece.records.cpu()
                keys = store.layout.split(gather_rows(piece._replace(records=records)))[0]
                assert piece.start == position
                assert torch.equal(keys, self.keys[:, :, position : piece.end])
                position = piece.end
            assert position == store.length == self.keys.shape[2]


@pytest.mark.parametrize("tiers", ["resident", "host", "host_and_disk", "cpu_and_disk"])
def test_any_sequence_of_operations_on_any_fork(machine, tiers, tmp_path):
    device = "cuda:0" if "host" in tiers else "cpu"
    model = tiny_model(num_hidden_layers=2).to(device)
    for seed in range(int(os.environ.get("KVOFFLOAD_SEEDS", 6))):
        draw = random.Random(seed)
        size, window = draw.randint(20_000, 150_000), draw.choice([None, None, 5, 40])
        budget = {"resident": None, "host_and_disk": {0: size, "cpu": 60_000}}.get(tiers, size)
        family = [Member(model, budget, tmp_path if "disk" in tiers else None, window)]
        for _ in range(80):
            one, action = draw.choice(family), draw.choice("aaaaaffcrrpxd")
            rows, length = len(one.keys), one.keys.shape[2]
            if action == "a" or not length:
                one.append(draw.choice([1, 1, 2, 9, 30, 270]), device)
            elif action == "f":
                family.append(fork := Member(model, budget, one.ledger.pool, window))
                fork.keys = one.keys
                for store, original in zip(fork.stores, one.stores, strict=True):
                    store.take(original)
            elif action == "c" and one.stores[0].can_truncate(kept := draw.choice([1, length // 2 + 1, length - 1])):
                one.keys = one.keys[:, :, :kept]
                for store in one.stores:
                    store.truncate(kept)
            elif action == "r":
                indices = [draw.randrange(rows) for _ in range(draw.choice([rows, 1, 3]))]
                one.keys = one.keys[indices]
                one.ledger.select_rows(indices)
            elif action == "p":
                one.ledger.check_fits([(length + draw.choice([1, 40, 500]), rows)])
                one.ledger.expect(length + draw.choice([1, 40, 500]))
            elif action == "x":
                one.ledger.expect(0)
            elif action == "d" and len(family) > 1:
                family.remove(one)
            one.check()
            usage = one.ledger.usage()
            assert budget is None or sum(usage.device_bytes.values()) <= size, seed
            assert tiers != "host_and_disk" or usage.pinned_bytes <= 60_000, seed
        for member in family:
            member.check()
