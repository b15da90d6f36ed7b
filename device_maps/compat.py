"""Every private name of torch, transformers and accelerate that this project uses.

A release may rename any of them. Those of a module or a class are looked up here, once, so that a missing one is a
single clear error at import and not a traceback in the middle of an answer.
"""

import copy
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.metadata import version
from operator import attrgetter
from typing import Any

import torch
import torch._dynamo
import transformers.masking_utils
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedModel
from transformers.generation import GenerationMixin

from device_maps.errors import KVOffloadError


def find(owner: object, path: str) -> Any:
    try:
        return attrgetter(path)(owner)
    except AttributeError as error:
        installed = ", ".join(f"{name} {version(name)}" for name in ("torch", "transformers", "accelerate"))
        raise KVOffloadError(
            f"kvoffload needs `{path}`, which is missing with {installed}. It is tested with torch 2.11 to 2.13 and "
            "transformers 5.27: install those, or a newer kvoffload."
        ) from error


def _getter(owner: object, *names: str) -> Callable[[Any], Any]:
    for name in names:
        find(owner, name)
    return attrgetter(*names)


def _method_name(name: str) -> str:
    find(GenerationMixin, name)
    return name


# torch's attention kernels that return a log-sum-exp.
cpu_flash_attention = find(torch, "_scaled_dot_product_flash_attention_for_cpu")
flash_attention = find(torch, "_scaled_dot_product_flash_attention")
efficient_attention = find(torch, "_scaled_dot_product_efficient_attention")
cudnn_attention = find(torch, "_scaled_dot_product_cudnn_attention")
flash_attention_forward = find(torch.ops.aten, "_flash_attention_forward")
efficient_attention_forward = find(torch.ops.aten, "_efficient_attention_forward")
choose_attention = find(torch, "_fused_sdp_choice")

has_matrix_units: Callable[[], bool] = find(torch, "cpu._is_amx_tile_supported")
torch_extension_path: str = find(torch, "_C.__file__")
mark_static_address = find(torch, "_dynamo.mark_static_address")
maybe_mark_dynamic = find(torch, "_dynamo.maybe_mark_dynamic")
_storage_use_count = find(torch, "_C._storage_Use_Count")
tree_leaves = find(torch, "utils._pytree.tree_leaves")
tree_map_only = find(torch, "utils._pytree.tree_map_only")
times_written: Callable[[Tensor], int] = _getter(Tensor, "_version")

# A module's own members, by name. The public iterators take ten times as long.
own_parameters: Callable[[nn.Module], dict[str, Tensor | None]] = _getter(nn.Module(), "_parameters")
own_buffers: Callable[[nn.Module], dict[str, Tensor | None]] = _getter(nn.Module(), "_buffers")
own_modules: Callable[[nn.Module], dict[str, nn.Module | None]] = _getter(nn.Module(), "_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = _getter(nn.Module(), "_non_persistent_buffers_set")
forward_hooks: Callable[[nn.Module], tuple[dict[int, Any], ...]] = _getter(
    nn.Module(), "_forward_pre_hooks", "_forward_hooks"
)
"""Those that run before a module and those that run after it, by their ids."""
_compiled_call = _getter(nn.Module, "_compiled_call_impl")

stock_mask_functions: dict[str, Callable[..., Any]] = find(
    transformers.masking_utils, "ALL_MASK_ATTENTION_FUNCTIONS._global_mapping"
)
_GENERIC_KERNELS = ("_supports_sdpa", "_supports_flash_attn", "_supports_flex_attn", "_supports_attention_backend")
_generic_kernels = [_getter(PreTrainedModel, flag) for flag in _GENERIC_KERNELS]
_can_compile = _getter(PreTrainedModel, "_can_compile_fullgraph")
_from_config = _getter(PreTrainedModel, "_from_config")

# The methods that `generate` calls on the model, in their order.
TAKE_LOOP_ARGUMENTS = _method_name("_extract_generation_mode_kwargs")
PREPARE_CONFIG = _method_name("_prepare_generation_config")
PREPARE_PROMPT = _method_name("_prepare_model_inputs")
ENCODE_MEDIA = _method_name("_prepare_multimodal_encoder_kwargs_for_generation")
PREPARE_CACHE = _method_name("_prepare_cache_for_generation")
PREPARE_PROCESSORS = _method_name("_get_logits_processor")
PREPARE_DRAFTS = _method_name("_get_candidate_generator")
PREFILL = _method_name("_prefill")
ADVANCE_ARGUMENTS = _method_name("_update_model_kwargs_for_generation")
_KEEPS_LOGITS = _method_name("_supports_logits_to_keep")
_TAKES_CACHE_LAYERS = _method_name("_supports_default_dynamic_cache")


class UsersCache:
    """Tells `generate` that the cache outlives the call, so that it takes back a step that it ran ahead."""

    _is_user_defined = True


def server_module(name: str, replaced: str) -> Any:
    """A module of `transformers serve` in which `kvoffload serve` takes the place of the function `replaced`."""
    with suppress(ImportError):  # Then `find` names what is missing.
        import_module(f"transformers.cli.{name}")
    find(transformers, f"cli.{name}.{replaced}")
    return find(transformers, f"cli.{name}")


def model_from_config(model_class: type[PreTrainedModel]) -> Callable[..., PreTrainedModel]:
    return _from_config(model_class)


def kept_in_fp32(model: PreTrainedModel) -> list[str]:
    return list(find(model, "_keep_in_fp32_modules") or ())


def runs_on_generic_kernels(model: nn.Module) -> bool:
    return isinstance(model, PreTrainedModel) and any(flag(model) for flag in _generic_kernels)


def compiles_whole(model: PreTrainedModel) -> bool:
    return _can_compile(model) and _generic_kernels[-1](model)


def takes_cache_layers(model: PreTrainedModel) -> bool:
    return not isinstance(model, GenerationMixin) or getattr(model, _TAKES_CACHE_LAYERS)()


def takes_logits_to_keep(model: PreTrainedModel) -> bool:
    return getattr(model, _KEEPS_LOGITS)()


def attention_name(model: PreTrainedModel) -> str:
    return find(model.config.get_text_config(decoder=True), "_attn_implementation")


def pad_token(config: GenerationConfig) -> Tensor:
    return find(config, "_pad_token_tensor")


def users_of_memory(tensor: Tensor) -> int:
    """Grows with each tensor that is a view or an alias of this one."""
    return _storage_use_count(find(tensor.untyped_storage(), "_cdata"))


def is_compiled(module: nn.Module) -> bool:
    return _compiled_call(module) is not None or hasattr(module.forward, "_torchdynamo_orig_callable")


def pipeline_stage(model: PreTrainedModel) -> Any:
    """transformers' description of this rank's stage, if the model was loaded with `pp_size`."""
    return vars(model).get("_pp_stage")


def tensor_parallel_group(model: PreTrainedModel) -> Any:
    is_split = (getattr(model, "_tp_size", None) or 1) > 1
    return find(model, "_device_mesh").get_group("tp") if is_split else None


def accelerate_hook(module: nn.Module) -> Any:
    return vars(module).get("_hf_hook")


def forward_inside_accelerate(module: nn.Module) -> str:
    """The name of the method that runs once accelerate has moved the arguments."""
    return "forward" if accelerate_hook(module) is None else "_old_forward"


def is_plain_linear(module: Any) -> bool:
    """Whether calling `module` only multiplies by `module.weight`."""
    if type(module) is not nn.Linear or module._forward_hooks or module._forward_pre_hooks:
        return False
    name = forward_inside_accelerate(module)
    is_unchanged = name not in vars(module) or is_method_of_class(module, vars(module)[name], "forward")
    is_dense = module.weight.is_floating_point() and not hasattr(module.weight, "__tensor_flatten__")
    return is_unchanged and is_dense and module.bias is None


def is_method_of_class(module: nn.Module, method: object, name: str) -> bool:
    return getattr(method, "__func__", None) is getattr(type(module), name)


def replica_of(module: nn.Module) -> nn.Module:
    """A module with the same weights, whose parts do not move their arguments as accelerate makes them."""
    replica = copy.copy(module)
    for name in ("_hf_hook", "_old_forward", "forward"):
        vars(replica).pop(name, None)
    replica._modules = {name: child and replica_of(child) for name, child in module._modules.items()}
    replica._buffers = dict(module._buffers)
    return replica
