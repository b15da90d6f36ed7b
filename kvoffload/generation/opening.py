"""How a call of `generate` begins on one of our caches.

`generate` trusts that a cache holds the start of its prompt, and passes on only the rest. So it is shown an
`Opening` in place of the cache, which looks empty. Every decoding mode then prepares the whole prompt as it always
does, images merged and positions computed, and `Prefill` decides how much of that is cached.
"""

import enum
import weakref
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from device_maps import compat
from device_maps.errors import KVOffloadError
from kvoffload.cache.sequence import Sequence
from kvoffload.generation.scoring import Scores
from kvoffload.hf.cache import BlockCache
from kvoffload.prefix.transcript import Mark

_TEXT_ARGUMENTS = ("input_ids", "inputs_embeds", "position_ids")
_PER_TOKEN_OUTPUTS = ("output_hidden_states", "output_attentions", "output_router_logits")
# Without `logits_to_keep`, a model gives no sign of how many draft tokens a pass verifies.
_LONGEST_DRAFT = 256
_REQUESTS: "weakref.WeakKeyDictionary[Sequence, Request]" = weakref.WeakKeyDictionary()


class Loop(enum.Enum):
    """What the decoding loop uses of its first pass."""

    PLAIN = enum.auto()
    """The last token's logits."""
    ASSISTED = enum.auto()
    """Those of a draft, too."""
    CUSTOM = enum.auto()
    """Anything."""


@dataclass
class Request:
    """What one call of `generate` asks for. The defaults are stock's, and the wrappers fill in the rest."""

    is_managed: bool = False
    """Set by `kvoffload.generate`: choose chunks, share equal rows, and trust no KV without its tokens."""
    is_custom: bool = False
    row_names: list[str] | None = None
    """PEFT's adapter for each row. It reaches the layers by hooks, where no mark would show it."""
    loop: Loop = Loop.CUSTOM
    chunk_size: int | None = None
    new_tokens: int = 1
    returns_details: bool = True
    scores: Scores | None = None
    """Takes the output of every chunk, for `score`."""


class Opening(BlockCache):
    """The cache as `generate` sees it: `start` tokens long until the first pass, and then as it is.

    `start` is 0 unless the caller relies on the cache for tokens that the prompt does not wholly describe.
    """

    def __init__(self, cache: BlockCache, request: Request) -> None:
        self.__dict__ = dict(vars(cache))
        self.cache, self.request = cache, request
        self.is_pending = True
        self.start = 0
        self.sources: list[int] | None = None
        """The cached row that each row of the prompt goes on from, if not its own."""
        self.prompt_end = 0
        self.num_outputs = 0
        """How many of the last tokens' outputs are wanted; 0 is all."""
        self.has_whole_prompt = True
        self._whole_ids: Tensor | None = None

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self.start if self.is_pending else super().get_seq_length(layer_idx)

    def get_query_offset(self, layer_idx: int = 0) -> Any:
        return self.start if self.is_pending else super().get_query_offset(layer_idx)

    def has_previous_state(self, layer_idx: int | None = None, state_idx: int | None = None) -> bool:
        return self.start > 0 if self.is_pending else super().has_previous_state(layer_idx, state_idx)

    def update(self, *args: Any, **kwargs: Any) -> Any:
        if self.is_pending:  # The model has got past its decoder's wrapper.
            self.give_up()
        return super().update(*args, **kwargs)

    def blank(self) -> Any:
        return self.cache.blank()

    def give_up(self) -> None:
        """Makes the cache what it appears to be, for a first pass that we cannot take over."""
        if torch.compiler.is_compiling():
            raise KVOffloadError("A custom decoding loop on a compiled model needs kvoffload.generate.")
        self.is_pending = False
        self.checkpoints.rewind(self.start)

    def see_prompt(self, prompt: Tensor, arguments: Mapping[str, Any]) -> None:
        """Decides `start` from the ids or embeddings that `generate` was given. It changes nothing."""
        with self.idle():
            length, transcript, mask = self.sequence.length, self.transcript, arguments.get("attention_mask")
            self.prompt_end = width = prompt.shape[1]
            self._whole_ids = prompt if prompt.ndim == 2 else None
            if isinstance(mask, Tensor) and mask.ndim == 2 and mask.shape[1] != width:
                if mask.shape[1] != length + width or self._whole_ids is None:
                    raise ValueError(
                        f"The attention mask covers {mask.shape[1]:,} tokens, the prompt has {width:,} and the cache "
                        f"holds {length:,}. Pass the whole prompt, or only the new ids with a mask that covers both."
                    )
                self.prompt_end, self.has_whole_prompt, self._whole_ids = mask.shape[1], False, None
                self._continue_at(length)
            elif transcript.handmade_from is not None and not self.request.is_managed:
                self._trust_handmade(length, width)
            elif length and self.view.placeholders and not _has_media(arguments):
                self.see_media(0)

    def see_media(self, num_given: int) -> None:
        """Stock lets a later turn leave out the images that are cached. Then `num_given` placeholders have theirs."""
        if self._whole_ids is None or self.start or not self.transcript.length:
            return
        ids = self._whole_ids.cpu()
        is_placeholder = torch.isin(ids, torch.tensor(self.view.placeholders, device="cpu"))
        if num_given >= is_placeholder.sum():
            return
        common, self.sources = self.transcript.best_matches(ids[..., None], slice(Mark.ID, Mark.ID + 1))
        common = self.checkpoints.latest_start(min(common, ids.shape[1] - 1, self.sequence.length))
        if num_given != is_placeholder[:, common:].sum():
            raise KVOffloadError(
                "The prompt has placeholders for images or other media that were not passed, and the cache cannot "
                "supply them. Pass the media of the whole prompt."
            )
        self._continue_at(common)

    def see_model_call(self, arguments: dict[str, Any]) -> None:
        """Notes which outputs the first pass must give, and turns off in `arguments` those that nobody will get."""
        request, model = self.request, self.view.model
        if "logits_to_keep" in arguments or compat.takes_logits_to_keep(model):
            self.num_outputs = kept if isinstance(kept := arguments.get("logits_to_keep", 0), int) else 0
        else:
            self.num_outputs = {Loop.PLAIN: 1, Loop.ASSISTED: _LONGEST_DRAFT, Loop.CUSTOM: 0}[request.loop]
        for name in _PER_TOKEN_OUTPUTS if request.loop is not Loop.CUSTOM else ():
            # `generate` returns no router logits, and an assistant may use the hidden states.
            is_used = name != "output_router_logits" and (request.returns_details or request.loop is Loop.ASSISTED)
            if not (is_used and arguments.get(name)) and (arguments.get(name) or getattr(self.view.config, name, 0)):
                arguments[name] = False

    def _trust_handmade(self, length: int, width: int) -> None:
        """KV that the user wrote has no tokens to compare, and stock `generate` continues it on the user's word."""
        known = min(self.transcript.length, width)
        if known and self._whole_ids is not None:
            ids = self._whole_ids.cpu()[..., None]
            if self.transcript.best_matches(ids, slice(Mark.ID, Mark.ID + 1))[0] < known:
                return
        if width <= length:
            raise KVOffloadError(
                f"The cache holds {length:,} tokens, some of them written by hand, which leaves none of the prompt's "
                f"{width:,} to compute. Call crop() or reset() first, or use kvoffload.generate."
            )
        self._continue_at(length)

    def _continue_at(self, start: int) -> None:
        self.start = start
        restore_position_offset(self, start, self.sources)


def restore_position_offset(cache: BlockCache, length: int, rows: list[int] | None = None) -> None:
    """Puts back on the model how far this cache's images have shifted the positions. Any other call overwrites it."""
    holder = cache.view.position_holder
    if holder is not None and 0 < length <= cache.transcript.length:
        marks = cache.transcript.marks[rows or slice(None), :length]
        offsets = marks[:, -1, Mark.LAST_AXIS] + 1 - (marks[..., Mark.ROLE] % 2).sum(dim=1)
        holder.rope_deltas = offsets[:, None].to(cache.view.resolver.best_guess(0))


@contextmanager
def serving(cache: BlockCache, request: Request) -> Iterator[None]:
    """Keeps `request` for as long as its call lasts, in case the model starts again from the whole prompt."""
    if cache.sequence in _REQUESTS:
        raise KVOffloadError("This cache is in use by a call that has not returned. Use a fork().")
    _REQUESTS[cache.sequence] = request
    try:
        yield
    finally:
        del _REQUESTS[cache.sequence]


def request_on(cache: BlockCache) -> Request | None:
    return _REQUESTS.get(cache.sequence)


def _has_media(arguments: Mapping[str, Any]) -> bool:
    return bool(arguments.get("mm_encoder_outputs")) or any(
        isinstance(value, Tensor) and value.is_floating_point() and name not in _TEXT_ARGUMENTS and "mask" not in name
        for name, value in arguments.items()
    )
