"""The `kvoffload` command. Text goes to stdout; progress, figures and errors go to stderr."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from transformers import AutoConfig, AutoTokenizer

import device_maps
from device_maps.sizes import DeviceKey, Size
from kvoffload import KVOffloadError, OffloadedCache
from kvoffload.cli import loading, text
from kvoffload.cli.conversation import Conversation
from kvoffload.store.limits import Budget, Limits

app = typer.Typer(
    help="Long documents in little GPU memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)

Model = Annotated[str, typer.Argument(metavar="MODEL", help="A model's name on the Hugging Face Hub, or its folder.")]
Dtype = Annotated[Literal["auto", "bfloat16", "float16", "float32"], typer.Option(help="Of the weights.")]
_SIZES = "One size like 2GiB for each compute device, or sizes by device like 0=2GiB,cpu=32GiB."


def converse(
    context: typer.Context,
    model: Model,
    prompt: Annotated[str | None, typer.Option(help="The question or instruction.")] = None,
    prompt_file: Annotated[
        Path | None, typer.Option(help="A UTF-8 document put before the prompt; - is stdin.")
    ] = None,
    max_new_tokens: Annotated[int, typer.Option(min=1)] = 256,
    budget: Annotated[str, typer.Option(help=f"The most that the cache may hold. {_SIZES}")] = "auto",
    cache_file: Annotated[Path | None, typer.Option(help="Keeps the document's KV for later runs.")] = None,
    offload_folder: Annotated[Path | None, typer.Option(help="For KV that host memory cannot hold.")] = None,
    decode: Annotated[Literal["auto", "prefetch", "host"], typer.Option(help="Who attends to host-held KV.")] = "auto",
    kv_dtype: Annotated[Literal["int8"] | None, typer.Option(help="Lossy 8-bit KV.")] = None,
    dtype: Dtype = "auto",
    device_map: Annotated[str, typer.Option(help="plan, or as in from_pretrained: auto, cpu, cuda:1.")] = "plan",
    temperature: Annotated[float, typer.Option(min=0, help="0 is greedy.")] = 0.0,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, without the chat template.")] = False,
) -> None:
    is_chat = context.info_name == "chat"
    if not is_chat and not (prompt or "").strip() and prompt_file is None:
        raise ValueError("There is no prompt. Pass --prompt TEXT, --prompt-file FILE, or both.")
    if str(prompt_file) == "-" and (is_chat or loading.world_size() > 1):
        raise ValueError("The document cannot come from stdin in a chat or under torchrun. Pass a file.")
    if is_chat and loading.world_size() > 1:
        raise ValueError("A chat cannot run under torchrun, whose ranks do not share stdin. Use `generate`.")
    if cache_file is not None and not cache_file.parent.is_dir():
        raise ValueError(f"Cannot keep a cache in {cache_file}: there is no folder {cache_file.parent}.")
    if cache_file is not None and loading.world_size() > 1:
        cache_file = cache_file.with_name(f"{cache_file.name}.rank{loading.rank()}of{loading.world_size()}")
    sizes: Budget = _by_device(budget) if "=" in budget else budget
    Limits(sizes)  # A typo should not cost the time it takes to load the model.
    document = None if prompt_file is None else text.read_document(prompt_file)

    config = AutoConfig.from_pretrained(model)
    if config.is_encoder_decoder:
        raise ValueError(f"{model} is an encoder-decoder model. The command takes decoder-only ones; use the library.")
    conversation = Conversation(AutoTokenizer.from_pretrained(model), document, raw, max_new_tokens, temperature)
    tokens = len(conversation.prompt_for(prompt or "")) + max_new_tokens
    loading.check_length(config, tokens)
    has_disk = offload_folder is not None
    loaded = loading.load_model(model, config, tokens=tokens, dtype=dtype, device_map=device_map, has_disk=has_disk)
    with OffloadedCache(loaded, budget=sizes, decode=decode, offload_folder=offload_folder, kv_dtype=kv_dtype) as cache:
        if cache_file is not None:
            conversation.read_document(loaded, cache, cache_file, prompt or "")
        for question in _questions(prompt) if is_chat else [prompt or ""]:
            loading.check_length(config, len(conversation.prompt_for(question)) + max_new_tokens)
            conversation.answer(loaded, cache, question, is_speaker=loading.rank() == 0)


app.command("generate", help="Answer one prompt.")(converse)
app.command("chat", help="Answer questions from stdin, one a line, reading the document once.")(converse)


@app.command()
def plan(
    model: Model,
    tokens: Annotated[int, typer.Option(min=1, help="The longest sequence, prompt and answer together.")],
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    max_memory: Annotated[
        str | None, typer.Option(help="Like 0=8GiB,1=24GiB,cpu=64GiB. By default, what is free.")
    ] = None,
    dtype: Dtype = "auto",
    json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Show what fits where. No weights are loaded."""
    memory = None if max_memory is None else _by_device(max_memory)
    result = device_maps.plan(model, tokens=tokens, batch_size=batch_size, max_memory=memory, dtype=dtype)
    print(result.to_json() if json else result)


def main() -> None:
    try:
        app(prog_name="kvoffload")
    except (KVOffloadError, ValueError, OSError, torch.OutOfMemoryError) as error:
        text.note(f"kvoffload: {error}")
        sys.exit(1)
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _by_device(sizes: str) -> dict[DeviceKey, Size]:
    pairs = [item.partition("=") for item in sizes.split(",")]
    by_device: dict[DeviceKey, Size] = {device.strip(): size for device, separator, size in pairs if separator}
    if len(by_device) < len(pairs):
        raise ValueError(f"{sizes!r} must give each device once, like 0=8GiB,cpu=32GiB.")
    return by_device


def _questions(first: str | None) -> Iterator[str]:
    if first:
        yield first
    while True:
        if sys.stdin.isatty():
            print("> ", end="", file=sys.stderr, flush=True)
        if not (line := sys.stdin.readline()):
            return
        if question := line.strip():
            yield question
