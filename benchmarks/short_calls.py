"""What a call costs apart from attention, on a model that is so deep and thin that Python is all of its time."""

from collections.abc import Iterator

from benchmarks.calls import measure
from benchmarks.workloads import Row, llama, prompt


def thin_layers() -> Iterator[Row]:
    """Short calls on 48 thin layers in bf16, ms"""
    model = llama(group=2, width=32, kv_heads=2, hidden_size=128, intermediate_size=256, num_hidden_layers=48)
    for new_tokens, repeats in [(1, 41), (24, 21)]:
        yield measure(model, prompt(model, 16), new_tokens, repeats)


SUITES = {"short_calls": thin_layers}
