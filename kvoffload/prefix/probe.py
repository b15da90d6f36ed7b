"""Checks that the model still computes what a cache holds, by computing a few of its tokens again.

Hooks, wrappers and edited attributes change a model in ways that no digest sees. Where a cache can go back, its last
tokens are computed again in the same pass as the new ones, and their KV is compared in every layer. Sliding and
recurrent layers cannot go back, so there a *witness* of the first tokens is run again, and each layer's output is
compared.
"""

import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager

import torch
from torch import Tensor, nn

from kvoffload.records import BLOCK_BYTES, Piece, Tier, runs_of
from kvoffload.store.store import Store
from kvoffload.transfer.link import gather_rows, wait_until_written

OVERLAP_TOKENS = 4
WITNESS_TOKENS = 8
# How far a token's states may move when only the shapes of its pass change. Each is twice the most that SmolLM2 or
# granite-4.0-350m showed, the first with bitsandbytes' 8-bit layers.
_TOLERANCES = {torch.int8: 0.45, torch.bfloat16: 8e-2, torch.float16: 1e-2}
_EXACT_TOLERANCE = 1e-4


def on_host(store: Store, pieces: list[Piece]) -> Iterator[Tensor]:
    """The records of `pieces` on the CPU, a few MB at a time, with one row for each batch row."""
    for piece in pieces:
        if piece.tier is Tier.HOST:
            wait_until_written(piece)
        for run in runs_of(store.on_host([piece], ()) if piece.tier is Tier.DISK else [piece], BLOCK_BYTES):
            yield gather_rows(run).cpu()


def stored_and_repeated(repeated: list[tuple[Store, Tensor]], start: int) -> tuple[list[Tensor], list[Tensor]]:
    """The keys and values that each store holds from `start` on, and those of the records that were computed again."""
    stored: list[Tensor] = []
    again: list[Tensor] = []
    for store, records in repeated:
        end = start + len(records)
        pieces = [piece.between(start, end) for piece in store.pieces(start) if piece.start < end]
        # A run from the disk is valid only until the next is read.
        halves = [store.layout.split(run.clone()) for run in on_host(store, pieces)]
        stored += halves[0] if len(halves) == 1 else [torch.cat(parts, dim=2) for parts in zip(*halves, strict=True)]
        again += store.layout.split(records.cpu())
    return stored, again


@contextmanager
def watching(layers: list[nn.Module], shape: tuple[int, int], row: int, tokens: slice) -> Iterator[list[Tensor]]:
    """Collects each layer's output for some tokens of a row, in a pass over `shape` rows and tokens."""
    outputs: list[Tensor] = []

    def note(layer: nn.Module, args: object, output: Tensor | tuple[Tensor, ...]) -> None:
        hidden = output if isinstance(output, Tensor) else output[0]
        hidden = hidden if hidden.shape[:2] == shape else hidden.movedim(0, -2)  # Several streams may come first.
        if hidden.shape[:2] == shape and is_ours():
            outputs.append(hidden[row, tokens].detach().flatten(1)[None, None].clone())

    is_ours = in_this_thread()
    with ExitStack() as hooks:
        for layer in layers:
            hooks.enter_context(layer.register_forward_hook(note))
        yield outputs


def in_this_thread() -> Callable[[], bool]:
    """For a hook to ask whether a call is ours. Other threads may be using the model meanwhile."""
    thread = threading.get_ident()
    return lambda: not torch.compiler.is_compiling() and threading.get_ident() == thread


def agree(before: list[Tensor], after: list[Tensor], dtype: torch.dtype, counts: Tensor | None = None) -> bool:
    """Whether two computations of the same tokens differ only by rounding in `dtype`.

    Each tensor is `[rows, heads, tokens, width]`. `counts` is `[rows, tokens]`, and false for padding.
    """
    if [states.shape for states in before] != [states.shape for states in after]:
        return False
    alike: dict[torch.Size, list[tuple[Tensor, Tensor]]] = defaultdict(list)
    for old, new in zip(before, after, strict=True):
        alike[old.shape].append((old.cpu(), new.cpu()))
    errors = []
    for pairs in alike.values():  # Stacked, so that many thin layers cost little.
        old, new = (torch.stack(states).float() for states in zip(*pairs, strict=True))
        errors.append((new - old).norm(dim=(2, 4)) / old.norm(dim=(2, 4)).clamp_min(1e-30))
    if not errors:
        return True
    is_off = ~(torch.cat(errors).amax(dim=0) <= _TOLERANCES.get(dtype, _EXACT_TOLERANCE))
    counts = torch.ones_like(is_off) if counts is None else counts
    # In half precision, rounding alone can send a token to another expert. A changed model moves most tokens.
    allowed = counts.sum(dim=1) // 2 if dtype in _TOLERANCES else 0
    return bool(((is_off & counts).sum(dim=1) <= allowed).all())
