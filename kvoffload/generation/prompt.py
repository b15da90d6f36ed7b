"""The arguments of a call to a model's decoder stack, and how to take a part of them."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers import Cache

from device_maps.compat import tree_leaves
from kvoffload.hf import families
from kvoffload.hf.mask import DeferredMask, without_counts
from kvoffload.prefix.transcript import Mark
from kvoffload.transfer.link import send

# The arguments with an entry for each token, and the dimension of those entries.
_PER_TOKEN = {"input_ids": 1, "inputs_embeds": 1, "position_ids": -1, "cache_position": -1, "token_type_ids": -1}
_PER_TOKEN |= families.PER_TOKEN_ARGUMENTS
_IN_OTHER_MARKS = ("input_ids", "inputs_embeds", "position_ids", "cache_position", *families.PACKED_ARGUMENTS.values())
_HASHED_AT_ONCE = 1 << 20


class Prompt:
    """Some tokens from position `start` on, with every argument that goes with them.

    An argument that has no entry for each token goes unchanged to every part. `obstacle` names one that cannot be
    told apart, so that the tokens must go through the model together.
    """

    def __init__(self, arguments: dict[str, Any], start: int, ids: Tensor | None = None) -> None:
        """`ids` are those that the decoder's embeddings were made from, if known."""
        self.arguments = arguments
        own_ids = arguments.get("input_ids")
        self.tokens: Tensor = arguments["inputs_embeds"] if own_ids is None else own_ids
        self.batch_size, length = shape = self.tokens.shape[:2]
        self.start, self.end = start, start + length
        self.ids = own_ids if own_ids is not None else ids if ids is not None and ids.shape == shape else None
        self.obstacle: str | None = None
        self.padding: Tensor | None = None
        self._overlays: list[DeferredMask] = []
        self._dims: dict[str, int] = {}
        self._constants: list[Tensor] = []
        if isinstance(masks := arguments.get("attention_mask"), dict):
            self.arguments = arguments = arguments | {"attention_mask": without_counts(masks, self.end)}
        for name, value in arguments.items():
            if name == "attention_mask":
                self._read_masks(value)
            elif name in _PER_TOKEN and value is not None and value.shape[_PER_TOKEN[name]] == length:
                self._dims[name] = _PER_TOKEN[name]
            elif isinstance(value, Tensor | list | tuple | dict) and name not in families.PACKED_ARGUMENTS:
                self._read_unknown(name, value)

    @property
    def can_share_rows(self) -> bool:
        """Whether rows with equal marks can be computed as one."""
        is_packed = any(self.arguments.get(name) is not None for name in families.PACKED_ARGUMENTS)
        return not (self._overlays or is_packed or any(tensor.ndim > 1 for tensor in self._constants))

    def check(self, table: nn.Embedding | None) -> None:
        """Refuses what the model would fail on only after the cache has let go of its tokens. `table` embeds ids."""
        positions, mask, tokens = self.arguments.get("position_ids"), self.arguments.get("attention_mask"), self.tokens
        if positions is not None and positions.shape[-1] not in (1, tokens.shape[1]):
            raise ValueError(f"position_ids has {positions.shape[-1]:,} entries for {tokens.shape[1]:,} tokens.")
        if isinstance(mask, Tensor) and mask.ndim == 2 and len(mask) not in (1, self.batch_size):
            raise ValueError(f"The attention mask has {len(mask)} rows, and the prompt has {self.batch_size}.")
        if table is None:
            return
        if tokens.ndim == 3 and tokens.is_floating_point() and tokens.shape[2] != table.embedding_dim:
            raise ValueError(f"inputs_embeds is {tokens.shape[2]} wide, and the model's are {table.embedding_dim}.")
        if tokens.ndim == 2 and len(outside := (ids := tokens.cpu())[(ids < 0) | (ids >= table.num_embeddings)]):
            raise ValueError(
                f"The prompt has the id {int(outside[0])}, and the model has {table.num_embeddings:,} tokens. Is the "
                "tokenizer this model's?"
            )

    def uncuttable(self) -> set[int]:
        """The positions at which no chunk may begin, because the token before attends to them."""
        if not self._overlays:
            return set()
        return set((self._sees_next().any(dim=0).nonzero().view(-1) + self.start + 1).tolist())

    def last_position(self) -> Tensor:
        positions = self.arguments.get("position_ids")
        return torch.tensor(self.end - 1, device="cpu") if positions is None else positions.max()

    def marks(self) -> Tensor:
        """What a `Transcript` keeps of these tokens. It stays on their device, so that nobody has to wait."""
        device, shape = self.tokens.device, self.tokens.shape[:2]
        content = self.tokens if self.tokens.ndim == 2 else _hashes(self.tokens)
        for name in sorted(self._dims, reverse=True):
            if name not in _IN_OTHER_MARKS:
                extra = _hashes(self.arguments[name].movedim(self._dims[name], 1).reshape(*shape, -1)).to(device)
                # Saved files hold the first form. The second leaves a token alone whose entry is zero.
                content = (
                    content * 1_000_003 + extra if name in ("token_type_ids", "per_layer_inputs") else content + extra
                )
        if self._constants and not self.start:  # What is mixed into the first token counts for all that follow.
            content = content.long().clone()
            for tensor in self._constants:
                rows = self.batch_size if tensor.ndim > 2 and not len(tensor) % self.batch_size else 1
                content[:, :1] += _hashes(tensor.reshape(rows, 1, -1)).to(device)
        padding = self.padding
        roles = torch.ones_like(content) if padding is None else padding[:, self.start : self.end].to(device) != 0
        if self._overlays:
            roles = roles + 2 * self._sees_next().to(device)
        positions = self.arguments.get("position_ids")
        positions = torch.arange(self.start, self.end, device=device) if positions is None else positions.to(device)
        last_axis = (positions[-1] if positions.ndim == 3 else positions).expand(shape)
        positions = _hashes(positions.permute(1, 2, 0)).expand(shape) if positions.ndim == 3 else last_axis
        ids = torch.full_like(content, -1) if self.ids is None else self.ids.to(device)
        return torch.stack((content, roles, positions, ids, last_axis), dim=2).long()

    def after(self, earlier: Tensor) -> "Prompt | None":
        """The whole prompt, given the marks of the tokens before `start`, if all of it is plain text."""
        is_text = "input_ids" in self._dims and set(self._dims) <= {"input_ids", "position_ids"}
        if not is_text or self._overlays or self.obstacle or earlier.shape[:2] != (self.batch_size, self.start):
            return None
        # The first token's content also has what is not per token, such as an adapter's name.
        is_ids = torch.equal(earlier[:, 1:, Mark.CONTENT], earlier[:, 1:, Mark.ID]) and earlier[..., Mark.ID].min() >= 0
        shown = 1 if self.padding is None else self.padding[:, : self.start].cpu() != 0
        if not (is_ids and torch.equal(earlier[..., Mark.POSITION], earlier[..., Mark.LAST_AXIS])):
            return None
        if (earlier[..., Mark.ROLE] != shown).any():  # The KV was computed with tokens that are now hidden.
            return None
        arguments = dict(self.arguments)
        for name, mark in (("input_ids", Mark.ID), ("position_ids", Mark.POSITION)):
            if (new := arguments.get(name)) is not None:
                if new.ndim != 2:
                    return None
                arguments[name] = torch.cat((earlier[..., mark].to(new), new.expand(self.batch_size, -1)), dim=1)
        return Prompt(arguments, 0)

    def tokens_of(self, start: int, end: int, rows: list[int]) -> dict[str, Tensor]:
        """The arguments that have an entry for each token, for some tokens and rows."""
        parts = {}
        for name, dim in self._dims.items():
            part = self.arguments[name].narrow(dim, start - self.start, end - start)
            rows_dim = part.ndim - 2 if name == "position_ids" else 0
            parts[name] = (part if part.ndim == 1 else self._select(part, rows, rows_dim)).contiguous()
        return parts

    def settings(self) -> dict[str, Any]:
        """The arguments that are not tensors."""
        of_tokens = (*self._dims, "attention_mask", *families.PACKED_ARGUMENTS, *families.STORED_ARGUMENTS)
        return {name: value for name, value in self.arguments.items() if name not in of_tokens}

    def part(self, start: int, end: int, rows: list[int], cache: Cache) -> dict[str, Any]:
        """All arguments for some tokens and rows. `cache` holds the tokens before `start`."""

        def cut(mask: DeferredMask | Tensor | None) -> DeferredMask | Tensor | None:
            if isinstance(mask, DeferredMask):
                padding = None if mask.padding is None else self._select(mask.padding[:, :end], rows)
                return mask.for_step(cache, len(rows), end - start, padding)
            return None if mask is None else self._select(mask[:, :end], rows)

        arguments = self.arguments | self.tokens_of(start, end, rows)
        if isinstance(mask := arguments.get("attention_mask"), dict):
            arguments["attention_mask"] = {kind: cut(each) for kind, each in mask.items()}
        elif mask is not None:
            arguments["attention_mask"] = cut(mask)
        for name, index in families.PACKED_ARGUMENTS.items():
            if arguments.get(name) is not None:
                is_packed = self.arguments[index]
                entries = (is_packed.flatten().cumsum(0).view_as(is_packed) - 1)[
                    :, start - self.start : end - self.start
                ]
                arguments[name] = [each[entries[arguments[index]].to(each.device)] for each in arguments[name]]
        if start > self.start:
            arguments |= {name: None for name in families.STORED_ARGUMENTS if name in arguments}
        return arguments

    def _select(self, tensor: Tensor, rows: list[int], dim: int = 0) -> Tensor:
        if len(rows) == self.batch_size or tensor.shape[dim] != self.batch_size:
            return tensor
        return tensor.index_select(dim, send(torch.tensor(rows, device="cpu"), tensor.device))

    def _read_masks(self, masks: object) -> None:
        for mask in masks.values() if isinstance(masks, dict) else [masks]:
            if isinstance(mask, DeferredMask):
                self._overlays += [] if mask.is_plain else [mask]
                mask = mask.padding
            if mask is None:
                continue
            if (
                isinstance(mask, Tensor)
                and mask.ndim == 2
                and len(mask) == self.batch_size
                and mask.shape[1] >= self.end
            ):
                self.padding = mask
            else:
                self.obstacle = "the attention mask is ready-made, and not one of padding for each token"

    def _read_unknown(self, name: str, value: object) -> None:
        length, is_source = self.end - self.start, name.startswith("encoder_") or name in families.STORED_ARGUMENTS
        is_plain = isinstance(value, Tensor) and not is_source and name not in _PER_TOKEN and "mask" not in name
        if is_plain and value.shape[:2] == (self.batch_size, length):  # type: ignore[attr-defined]
            self._dims[name] = 1
            return
        for tensor in tree_leaves(value):
            if isinstance(tensor, Tensor) and tensor.numel():
                self._constants.append(tensor)
                is_unclear = name in _PER_TOKEN or name.startswith("cu_seq") or (length > 1 and length in tensor.shape)
                if is_unclear and not is_source:
                    self.obstacle = f"`{name}` has a tensor of shape {list(tensor.shape)}, which cannot be cut by token"

    def _sees_next(self) -> Tensor:
        seen = torch.zeros(self.tokens.shape[:2], dtype=torch.bool, device=self.tokens.device)
        for mask in self._overlays:
            seen[:, :-1] |= mask.sees_next().to(seen.device)
        return seen


def _hashes(vectors: Tensor) -> Tensor:
    """A 64-bit hash of each vector in `[batch, tokens, width]`."""
    bits = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[vectors.itemsize]
    odd = 2 * torch.randint(1 << 62, vectors.shape[2:], generator=torch.Generator().manual_seed(0), device="cpu") + 1
    weights = send(odd, vectors.device)
    step = max(1, _HASHED_AT_ONCE // vectors[:, 0].numel())
    return torch.cat([(part.view(bits) * weights).sum(dim=2) for part in vectors.detach().split(step, dim=1)], dim=1)
