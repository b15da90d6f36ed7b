"""Mends what stock `generate` gets wrong about a cache that is filled already."""

from typing import Any

from torch import Tensor

from device_maps.errors import KVOffloadError
from kvoffload.adapter.contents import Contents


def continue_from(contents: Contents, ids: Tensor, kwargs: dict[str, Any]) -> None:
    """`kwargs` are those of the first `prepare_inputs_for_generation`, and are changed in place."""
    length, num_rows = int(contents.length), contents.batch_size
    if kwargs.get("next_sequence_length") is None and _is_whole_draft(contents, ids, kwargs):
        kwargs["next_sequence_length"] = ids.shape[1] - length
    if (num_new := kwargs.get("next_sequence_length")) is not None and num_new <= 0:
        raise KVOffloadError(
            f"The cache holds {length:,} tokens, which leaves none of the prompt's {length + num_new:,} to compute. "
            "Call reset() first, or use kvoffload.generate, which keeps only the common prefix."
        )
    if num_new is not None and 0 < num_rows < len(ids) and len(ids) % num_rows == 0:  # Beams or samples.
        prefixes = ids[:, :length].unflatten(0, (num_rows, -1))
        if (prefixes == prefixes[:, :1]).all():
            contents.select_rows([row * num_rows // len(ids) for row in range(len(ids))])


def _is_whole_draft(contents: Contents, ids: Tensor, kwargs: dict[str, Any]) -> bool:
    """Assisted decoding, which records the past, begins with the whole prompt whatever the cache holds."""
    if not contents.recording_layers:
        return False
    if (mask := kwargs.get("attention_mask")) is not None:
        return mask.shape[1] == ids.shape[1]
    return (positions := kwargs.get("position_ids")) is not None and not positions[..., 0].any()
