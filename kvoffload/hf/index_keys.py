"""Sparse attention's index keys, kept with one record for each token so that they are cut and shared as KV is.

A model has one index key for each *group* of a row's tokens, not counting padding, and knows it only once the group
is complete. So a key is dealt out in equal parts to the token that completes its group and to those that follow.
The latest key, of which some parts have no token yet, and the *tail* of raw states from which the model will make the
next, are kept as recurrent state. Where a group is one token there is no such state.

`counts` is transformers' mask for such layers: for each row, how many real tokens precede each position, after some
negative entries for unused capacity.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers.cache_utils import LinearAttentionLayer

from kvoffload.hf.layer import BlockLayer
from kvoffload.records import Piece, Tier

_LATEST, _TAIL = range(2)


def new_state() -> LinearAttentionLayer:
    """Each part is the state of a convolution of width 1, which can be cropped, copied and saved like any other."""
    return LinearAttentionLayer(number_of_states=2)


def num_groups(counts: Tensor, group_size: int) -> int:
    return (counts.shape[1] + group_size - 2) // group_size


class IndexKeys:
    """Takes the keys of a step's groups, and gives those of all groups as a stock layer would."""

    def __init__(self, layer: BlockLayer, group_size: int, state: LinearAttentionLayer | None) -> None:
        self.layer, self.group_size, self.state = layer, group_size, state

    @property
    def tail(self) -> Tensor | None:
        return self._held(_TAIL)

    @torch.no_grad()
    def update(
        self, keys: Tensor, counts: Tensor, num_tokens: int, tail: Tensor | None, groups: Tensor | None, is_traced: bool
    ) -> list[Tensor]:
        """`keys` is `[batch, groups, width]`, from the first group that was not complete before these tokens.

        The result is in parts along the groups. If there are several, they may be views of the store.
        """
        size, (batch_size, _, width) = self.group_size, keys.shape
        before, after = counts[:, -num_tokens - 1, None], counts[:, -num_tokens:]
        latest = self._held(_LATEST)
        known = pad(keys, (0, 0, 1, 0)) if latest is None else torch.cat((latest[:, None], keys), dim=1)
        progress = after - before + before % size  # For each token, the real ones since the last old group's end.
        parts = pad(known, (0, -width % size)).view(batch_size, known.shape[1] * size, -1)
        records = _taken(parts, progress).unsqueeze(1)
        pieces = self.layer.append(records, records[..., :0], is_traced=is_traced)
        latest = None if self.state is None else self._remember(known, progress, tail, groups)
        return self._by_group(self._resident(pieces, records), counts, latest, width)

    def _held(self, which: int) -> Tensor | None:
        held = None if self.state is None else self.state.conv_states[which]
        return None if held is None else held[..., -1]

    def _resident(self, pieces: list[Piece], new: Tensor) -> Tensor:
        """`[batch, tokens, part]`"""
        if len(pieces) == 1 and pieces[0].tier is Tier.DEVICE and pieces[0].rows is None:
            return pieces[0].records[:, :, 0].transpose(0, 1)
        return self.layer.read_whole(pieces, new, new)[0][:, 0]

    def _by_group(self, records: Tensor, counts: Tensor, latest: Tensor | None, width: int) -> list[Tensor]:
        """The keys of incomplete groups are never selected, so they may be anything."""
        size, count, (batch_size, length, part) = self.group_size, num_groups(counts, self.group_size), records.shape
        if counts.is_cpu and int(counts[:, -1].min()) == length:  # Without padding, a rank is a position.
            last = [] if latest is None else [latest]
            dealt = max(length // size - len(last), 0)
            keys = records[:, size - 1 : size - 1 + dealt * size].reshape(batch_size, dealt, size * part)
            return [keys[..., :width], *last, keys.new_zeros((batch_size, count - dealt - len(last), width))]
        ranks = torch.arange(size - 1, size - 1 + count * size, device=counts.device).repeat(batch_size, 1)
        positions = torch.searchsorted(counts.contiguous(), ranks, right=True) - 1 + counts[:, :1]
        keys = _taken(records, positions.clamp_max(length - 1)).reshape(batch_size, count, -1)[..., :width]
        if latest is not None:
            keys.scatter_(1, (counts[:, -1:, None] // size - 1).clamp_min(0).expand_as(latest), latest)
        return [keys]

    def _remember(self, known: Tensor, progress: Tensor, tail: Tensor | None, groups: Tensor | None) -> Tensor:
        """Keeps the state after the last token, or after each while they may be cropped. Returns the latest key."""
        state, size, num_tokens = self.state, self.group_size, progress.shape[1]
        assert state is not None
        progress = progress if state.record_past else progress[:, -1:]
        latest = _taken(known, progress // size)
        state.update_conv_state(latest.movedim(1, -1), _LATEST, conv_kernel_size=1)
        state.cumulative_length_linear.add_(num_tokens - progress.shape[1])
        if tail is not None:
            tails = tail[:, None]
            if state.record_past and groups is not None:
                is_later = torch.arange(size, device=tail.device) >= (progress % size)[..., None]
                tails = _taken(torch.cat((groups, tails), dim=1), progress // size).masked_fill(is_later[..., None], 0)
            state.update_conv_state(tails.movedim(1, -1), _TAIL, conv_kernel_size=1)
        return latest[:, -1:]


def _taken(entries: Tensor, places: Tensor) -> Tensor:
    """For each row of `[batch, entries, ...]`, those at its `places`."""
    return entries[torch.arange(len(entries), device=places.device)[:, None], places]
