"""One model type against stock `generate`."""

from typing import NamedTuple
from unittest import mock

import torch
from transformers import Cache

from device_maps.placement import window_bytes
from kvoffload import OffloadedCache, ResidentCache, UnsupportedModelError
from kvoffload.hf import families
from tests.models import assert_same, offloading, prompt, run, to_gpu
from tests.simulator import Machine
from tests.sweep.toys import toy_model

BLOCK, WHOLE, NOT_OFFLOADED = "Block path", "Whole-layer path", "Not offloaded"
REFUSED, NO_TOY, WRONG = "Refused", "Stock does not run at toy size", "Wrong"
_NEW_TOKENS = 4


class Verdict(NamedTuple):
    model_type: str
    path: str
    reason: str = ""


def verdict(model_type):
    inputs = prompt(40, (0, 7))
    try:
        model = toy_model(model_type)
        expected = run(model.generate, inputs, _NEW_TOKENS)
        assert_same(run(model.generate, inputs, _NEW_TOKENS), expected)
    except Exception as error:
        return Verdict(model_type, NO_TOY, repr(error))
    if not _depends_on_cache(model, inputs, expected):
        return Verdict(model_type, NO_TOY, "the toy's logits do not depend on its cache")
    steps = []
    model.register_forward_hook(lambda *args: steps.append(None))
    try:
        return Verdict(model_type, _path(model, inputs, expected))
    except UnsupportedModelError as error:
        return Verdict(model_type, WRONG if steps else REFUSED, str(error))
    except Exception as error:
        return Verdict(model_type, WRONG, repr(error))


def path_of(cache):
    stores = [layer.store for layer in cache.layers if hasattr(layer, "store") and layer.store.length]
    if not stores:
        return NOT_OFFLOADED
    return WHOLE if any(store.is_read_whole for store in stores) else BLOCK


def third_of_kv(cache):
    """A budget for the state that cannot be offloaded, and for a third of the rest or else the least that works."""
    stores = [layer.store for layer in cache.layers if hasattr(layer, "store")]
    indexes = [store for store in cache.sequence.stores if store.is_index]
    state = sum(cache.stats().device_bytes.values()) - sum(store.device_bytes for store in stores + indexes)
    state -= cache.sequence.ledger.shares.parked_bytes  # Checkpoints are not kept on a GPU.
    state += sum(window_bytes(store.length + 1, store.token_bytes) for store in indexes)
    kv = sum(piece.records.nbytes for store in stores for piece in store.pieces(store.first))
    return state + max(kv // 3, (len(cache.layers) + 6) * max((store.token_bytes for store in stores), default=0))


def _depends_on_cache(model, inputs, expected):
    """A comparison proves nothing unless damage to the cached KV would show in it."""
    update, damaged = Cache.update, []

    def damaging(cache, keys, values, *args, **kwargs):
        damaged.append(True)
        is_prompt = keys is not None and keys.shape[2] > 1
        return update(cache, *((-keys, -values) if is_prompt else (keys, values)), *args, **kwargs)

    with mock.patch.object(Cache, "update", damaging):
        logits = torch.stack(run(model.generate, inputs, _NEW_TOKENS).logits)
    return not damaged or (logits - torch.stack(expected.logits)).abs().max() > 1e-2 * logits.abs().max()


def _sharing_a_document(inputs):
    """Both rows begin with the same 30 tokens, behind different padding."""
    ids = inputs["input_ids"].clone()
    ids[1, 7:37] = ids[0, :30]
    return inputs | {"input_ids": ids}


def _path(model, inputs, expected):
    resident = ResidentCache(model)
    assert_same(run(model.generate, inputs, _NEW_TOKENS, cache=resident), expected)
    path, budget = path_of(resident), third_of_kv(resident)
    for other in (prompt(9), _sharing_a_document(inputs)):
        assert_same(run(offloading(model), other, 2), run(model.generate, other, 2))
    with Machine(num_gpus=1), torch.no_grad():
        cache = OffloadedCache(model.cuda(), budget=budget)
        size = None if families.why_not_continued(model, has_state=cache.has_state) else 17
        actual = run(offloading(model), to_gpu(inputs), _NEW_TOKENS, cache=cache, prefill_chunk_size=size)
        assert_same(actual, expected)
        assert path_of(cache) == path
        assert path == NOT_OFFLOADED or cache.stats().host_bytes
        assert path == NOT_OFFLOADED or cache.stats().device_bytes["cuda:0"] <= budget
    return path
