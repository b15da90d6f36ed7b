"""The options that several commands share, in groups."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from device_maps.sizes import DeviceKey, Size, parse_size, parse_sizes
from kvoffload.cli.text import MalformedError
from kvoffload.generation.drafting import Draft
from kvoffload.store.limits import Limits, split_disk

_SIZES = "One size like 2GiB for each compute device, or sizes by device like 0=2GiB,cpu=32GiB."
# No device is smaller, so a bare number below this was meant as gigabytes or megabytes.
_FEWEST_BYTES = 1_000_000
_TemplateKwargs = Annotated[
    str | None, Option(metavar="JSON", help="""For the chat template, like '{"enable_thinking": false}'.""")
]


@dataclass(frozen=True)
class ModelOptions:
    """Which model, as far as its size depends on it."""

    model: Annotated[str, Argument(metavar="MODEL", help="A model's name on the Hugging Face Hub, or its folder.")]
    dtype: Annotated[Literal["auto", "bfloat16", "float16", "float32"], Option(help="Of the weights.")] = "auto"
    quantization: Annotated[
        Literal["bnb-4bit", "bnb-8bit"] | None, Option(help="Quantize the weights with bitsandbytes as they load.")
    ] = None
    yarn: Annotated[float | None, Option(metavar="FACTOR", help="Extend the context this many times with YaRN.")] = None
    yarn_original: Annotated[
        int | None, Option(min=1, metavar="TOKENS", help="The length that --yarn extends, if not the config's.")
    ] = None


@dataclass(frozen=True)
class LoadOptions:
    """How the model is loaded."""

    adapter: Annotated[str | None, Option(help="A PEFT adapter, such as a LoRA: its folder or its name.")] = None
    device_map: Annotated[str, Option(help="plan, or as in from_pretrained: auto, cpu, cuda:1.")] = "plan"


@dataclass(frozen=True)
class KVOptions:
    """How the KV is kept and read."""

    budget: Annotated[str, Option(help=f"The most that the cache may hold. {_SIZES}")] = "auto"
    decode: Annotated[Literal["auto", "prefetch", "host"], Option(help="Who attends to host-held KV.")] = "auto"
    kv_dtype: Annotated[Literal["int8"] | None, Option(help="Lossy 8-bit KV.")] = None
    draft: Annotated[
        Literal["auto", "on", "off"], Option(help="Check several tokens in each pass over offloaded KV. It is exact.")
    ] = "auto"

    def __post_init__(self) -> None:
        with _parsing("--budget"):  # A typo should not cost the time it takes to load the model.
            Limits(self.sizes)

    @property
    def sizes(self) -> str | dict[DeviceKey, Size]:
        """`budget` as the library takes it."""
        return _by_device(self.budget) if "=" in self.budget else self.budget

    @property
    def drafts(self) -> Draft:
        """`draft` as the library takes it."""
        return "auto" if self.draft == "auto" else self.draft == "on"


@dataclass(frozen=True)
class CacheOptions(KVOptions):
    """For the cache of one conversation."""

    offload_folder: Annotated[Path | None, Option(help="For KV that host memory cannot hold.")] = None


@dataclass(frozen=True)
class StoreOptions(KVOptions):
    """For a store of many prompts."""

    folder: Annotated[Path | None, Option(help="Keeps prompts that memory cannot hold, and across restarts.")] = None

    def __post_init__(self) -> None:
        with _parsing("--budget"):
            in_memory, on_disk = split_disk(self.sizes)
            Limits(in_memory)
        if on_disk is not None and self.folder is None:
            raise ValueError("A budget for the disk needs --folder.")

    @property
    def for_plan(self) -> CacheOptions:
        return CacheOptions(kv_dtype=self.kv_dtype, offload_folder=self.folder)


@dataclass(frozen=True)
class ServerOptions:
    """Those of `transformers serve`, under its names."""

    host: Annotated[str, Option(help="The address to listen on.")] = "127.0.0.1"
    port: Annotated[int, Option(min=0, max=65535)] = 8000
    max_model_len: Annotated[
        int | None, Option(min=2, metavar="TOKENS", help="The longest request. By default the model's context.")
    ] = None
    chat_template_kwargs: _TemplateKwargs = None
    enable_cors: Annotated[bool, Option("--enable-cors", help="Let any web page call the server.")] = False


@dataclass(frozen=True)
class PromptOptions:
    """What the model reads."""

    prompt: Annotated[str | None, Option(help="The question or instruction.")] = None
    prompt_file: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A UTF-8 document put before the prompt; - is stdin. Repeat it for several."),
    ] = None
    system: Annotated[str | None, Option(help="The system message.")] = None
    chat_template_kwargs: _TemplateKwargs = None
    raw: Annotated[bool, Option("--raw", help="Continue the text, without the chat template.")] = False
    cache_file: Annotated[Path | None, Option(help="Keeps the document, its KV and a chat for later runs.")] = None
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a cache file that holds something else.")] = False


@dataclass(frozen=True)
class AnswerOptions:
    """How the model answers."""

    max_new_tokens: Annotated[int, Option(min=0, help="The longest answer. 0 only fills --cache-file.")] = 256
    temperature: Annotated[float | None, Option(min=0, help="0 is greedy. By default 0, or 1 with --top-p.")] = None
    top_p: Annotated[float | None, Option(min=0, max=1, help="Sample from this share of the probability.")] = None
    seed: Annotated[int | None, Option(min=0, max=2**63 - 1, help="Makes sampling repeatable.")] = None
    quiet: Annotated[bool, Option("--quiet", help="Print no progress or figures.")] = False

    @property
    def sampling(self) -> dict[str, bool | float]:
        """Arguments for `generate`."""
        if self.temperature == 0 or (self.temperature is None and self.top_p is None):
            return {"do_sample": False}
        top_p = {} if self.top_p is None else {"top_p": self.top_p}
        return {"do_sample": True, "temperature": self.temperature or 1.0, **top_p}


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Shows typer each parameter of `command` that is a dataclass as one option for each of its fields."""
    own = inspect.signature(command).parameters
    groups = {name: one.annotation for name, one in own.items() if dataclasses.is_dataclass(one.annotation)}
    fields = {name: inspect.signature(group).parameters for name, group in groups.items()}  # type: ignore[arg-type]

    def run(**values: Any) -> None:
        made = {name: own[name].annotation(**{key: values.pop(key) for key in fields[name]}) for name in groups}
        command(**made, **values)

    flat = [field for name, one in own.items() for field in fields.get(name, {name: one}).values()]
    functools.update_wrapper(run, command, assigned=("__name__", "__doc__"))
    run.__annotations__ = {field.name: field.annotation for field in flat}
    run.__signature__ = inspect.Signature([field.replace(kind=field.KEYWORD_ONLY) for field in flat])  # type: ignore[attr-defined]
    return run


def parse_max_memory(typed: str) -> dict[DeviceKey, Size]:
    with _parsing("--max-memory"):
        sizes = _by_device(typed)
        parse_sizes({device: size for device, size in sizes.items() if device != "disk"})
        for device, size in sizes.items():
            if 0 < parse_size(size) < _FEWEST_BYTES and not str(size).strip()[-1].isalpha():
                raise ValueError(f"{device}={size} needs a unit, like {device}={size}GiB.")
    return sizes


@contextmanager
def _parsing(flag: str) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise MalformedError(f"{flag}: {error}") from error


def _by_device(sizes: str) -> dict[DeviceKey, Size]:
    pairs = [item.partition("=") for item in sizes.split(",")]
    parsed: dict[DeviceKey, Size] = {device.strip(): size for device, separator, size in pairs if separator}
    if len(parsed) < len(pairs):
        raise ValueError(f"{sizes!r} must give each device once, like 0=8GiB,cpu=32GiB.")
    return parsed
