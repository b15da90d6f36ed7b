"""Keeps what a vision encoder made of recent images, so that a later turn does not encode them again."""

import hashlib
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.utils import ModelOutput

from device_maps import compat
from kvoffload.hf.cache import BlockCache
from kvoffload.prefix.fingerprint import context_of
from kvoffload.prefix.interventions import watching_hooks
from kvoffload.records import bytes_of

Arguments = dict[str, Any]
_MAX_BYTES = 256 << 20
# What the language model takes from an encoder's output, and what it leaves.
_USED = ("pooler_output", "deepstack_features")
_UNUSED = ("last_hidden_state", "hidden_states", "attentions")


class _Encoded:
    """One image's features, in host memory."""

    def __init__(self, output: ModelOutput) -> None:
        features = {name: output[name] for name in _USED if name in output}
        tensors = [leaf for leaf in compat.tree_leaves(features) if isinstance(leaf, Tensor)]
        self.kind, self.device, self.nbytes = type(output), tensors[0].device, sum(each.nbytes for each in tensors)
        self.features = compat.tree_map_only(Tensor, lambda tensor: tensor.to("cpu", copy=True), features)


def encoded_once(cache: BlockCache, prepare: Callable[[Arguments], Arguments], arguments: Arguments) -> Arguments:
    """`prepare` is transformers' step that replaces the pixels among `generate`'s arguments with their features."""
    model = cache.view.model
    encoder = getattr(model.base_model, "get_image_features", None)
    if encoder is None or arguments.get("pixel_values") is None or arguments.get("mm_encoder_outputs"):
        return prepare(arguments)
    given = {name: arguments[name] for name in inspect.signature(encoder).parameters if name in arguments}
    inside = set(cache.view.decoder.modules()) | {model, model.base_model}
    outside = [module for module in model.modules() if module not in inside]
    recent, images = cache.images, list[_Encoded]()
    circumstances, has_run = _circumstances(model, outside), False
    for image in _each_image(given):
        digest = _digest(image)
        if (encoded := recent.pop(circumstances + digest, None)) is None:
            with watching_hooks(outside) as changes:
                output = prepare(dict(image))["mm_encoder_outputs"].get("image")
            # What a hook does can change unseen. And a family with further outputs may need all images at once.
            if changes or output is None or not _is_plain(output):
                return prepare(arguments)
            encoded = _Encoded(output)
            if not has_run:  # An encoder's first call may add hooks that collect its hidden states.
                circumstances, has_run = _circumstances(model, outside), True
        images.append(encoded)
        recent[circumstances + digest] = encoded
    for key in list(recent):
        if sum(each.nbytes for each in list(recent.values())) > _MAX_BYTES:
            recent.pop(key, None)
    features = {name: _joined([image.features[name] for image in images], name) for name in images[0].features}
    output = images[0].kind(**compat.tree_map_only(Tensor, lambda each: each.to(images[0].device, copy=True), features))
    rest = {name: value for name, value in arguments.items() if name != "pixel_values"}
    return prepare(rest | {"mm_encoder_outputs": {"image": output}})


def _each_image(arguments: Arguments) -> list[Arguments]:
    """The encoder's arguments for one image at a time, or all together where they cannot be told apart."""
    parts = {name: value.split(1) for name, value in arguments.items() if isinstance(value, Tensor) and value.ndim}
    if (grids := arguments.get("image_grid_thw")) is not None:  # The patches of all images are in one list.
        sizes = grids.prod(dim=1).tolist()
        if sum(sizes) == len(arguments["pixel_values"]):
            parts["pixel_values"] = arguments["pixel_values"].split(sizes)
    is_listed = any(
        isinstance(leaf, Tensor) for name in arguments.keys() - parts for leaf in compat.tree_leaves(arguments[name])
    )
    if is_listed or len({len(each) for each in parts.values()}) != 1 or "image_sizes" in arguments.keys() - parts:
        return [arguments]
    return [arguments | dict(zip(parts, image, strict=True)) for image in zip(*parts.values(), strict=True)]


def _is_plain(output: ModelOutput) -> bool:
    by_layer = output.get("deepstack_features") or [[torch.empty(0, device="cpu")]]
    is_known = set(output) <= {*_USED, *_UNUSED} and output.get("pooler_output") is not None
    return is_known and all(isinstance(each, Tensor) for each in by_layer[0])


def _joined(parts: list[Any], name: str) -> Any:
    if name == "deepstack_features":
        return [_joined(list(layer), "") for layer in zip(*parts, strict=True)]
    return torch.cat(parts) if isinstance(parts[0], Tensor) else [each for part in parts for each in part]


def _circumstances(model: PreTrainedModel, modules: list[nn.Module]) -> bytes:
    return hashlib.sha256(repr((context_of(model, None), list(map(_settings, modules)))).encode()).digest()


def _settings(module: nn.Module) -> list[object]:
    numbers = [item for item in vars(module).items() if isinstance(item[1], int | float | str)]
    return [type(module), numbers, id(vars(module).get("forward")), *map(list, compat.forward_hooks(module))]


def _digest(arguments: Arguments) -> bytes:
    digest = hashlib.sha256(repr(list(arguments)).encode())
    for leaf in compat.tree_leaves(arguments):
        if isinstance(leaf, Tensor):
            digest.update(bytes_of(leaf.detach().cpu().flatten().contiguous()))
        digest.update(repr((leaf.shape, leaf.dtype) if isinstance(leaf, Tensor) else leaf).encode())
    return digest.digest()
