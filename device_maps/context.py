"""How many tokens a model can read, and how to make that more."""

import math

from transformers import PreTrainedConfig

from device_maps.errors import UnsupportedModelError

_LENGTHS = ("max_position_embeddings", "max_seq_len", "max_target_positions")


def context_length(config: PreTrainedConfig) -> int | None:
    """The most tokens that the model was made to read, or `None` if its config sets no limit."""
    config = config.get_text_config(decoder=True)
    lengths = (getattr(config, name, None) for name in _LENGTHS)
    length = next((length for length in lengths if isinstance(length, int) and length > 0), None)
    rope = getattr(config, "rope_parameters", None) or {}
    if length is not None and rope.get("rope_type") in ("dynamic", "linear", "yarn"):
        return max(length, int(rope.get("original_max_position_embeddings", length) * (rope.get("factor") or 1)))
    return length


def takes_yarn(config: PreTrainedConfig) -> bool:
    """Whether the model has rotary positions that are not scaled in another way already."""
    return _rope(config).get("rope_type") in ("default", "yarn") and context_length(config) is not None


def extend_with_yarn(config: PreTrainedConfig, factor: float, original: int | None = None) -> None:
    """Changes `config` to read `factor` times the `original` length, which by default is the config's own."""
    if not 1 < factor < math.inf:
        raise ValueError(f"The YaRN factor must be more than 1, not {factor}.")
    text, rope = config.get_text_config(decoder=True), _rope(config)
    if not takes_yarn(config):
        cause = f"its positions are already scaled by {rope['rope_type']!r}" if rope else "it has no rotary positions"
        raise UnsupportedModelError(f"YaRN cannot extend this {config.model_type} model: {cause}.")
    original = int(original or rope.get("original_max_position_embeddings") or text.max_position_embeddings)
    rope.update(rope_type="yarn", factor=float(factor), original_max_position_embeddings=original)
    text.max_position_embeddings = int(original * factor)


def _rope(config: PreTrainedConfig) -> dict[str, str | float]:
    """The rotary settings of the layers that see the whole context."""
    rope = getattr(config.get_text_config(decoder=True), "rope_parameters", None) or {}
    return rope if "rope_type" in rope else rope.get("full_attention") or {}
