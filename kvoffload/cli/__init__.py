"""The `kvoffload` command. Text goes to stdout; progress, figures and errors go to stderr."""

import itertools
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import metadata
from pathlib import Path
from typing import Annotated, Literal

import torch
import typer
from transformers import AutoTokenizer, PreTrainedConfig
from transformers.utils import logging
from transformers.utils.import_utils import is_serve_available

from device_maps.context import context_length, takes_yarn
from kvoffload import OffloadedCache
from kvoffload.cli import loading, text
from kvoffload.cli.cache_file import CacheFile
from kvoffload.cli.conversation import Conversation
from kvoffload.cli.options import (
    AnswerOptions,
    CacheOptions,
    LoadOptions,
    ModelOptions,
    PromptOptions,
    ServerOptions,
    StoreOptions,
    parse_max_memory,
    with_groups,
)
from kvoffload.cli.prompts import Preamble, Prompts, TooLongError, parse_template_kwargs

app = typer.Typer(
    help="Long documents in little GPU memory.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


def _print_version(is_asked: bool) -> None:
    if is_asked:
        print(f"kvoffload {metadata.version('kvoffload')}")
        raise typer.Exit


@app.callback()
def _before_any_command(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    pass


@app.command()
@with_groups
def generate(
    model: ModelOptions, load: LoadOptions, asked: PromptOptions, answer: AnswerOptions, cache: CacheOptions
) -> None:
    """Answer one prompt."""
    if not answer.max_new_tokens and asked.cache_file is None:
        raise text.MalformedError("--max-new-tokens 0 only reads and saves the document, so it needs --cache-file.")
    question = text.checked(asked.prompt or "", "--prompt")
    if not question.strip() and not asked.prompt_file:
        raise ValueError("There is no prompt. Pass --prompt TEXT, --prompt-file FILE, or both.")
    config = loading.read_config(model)
    with _advising(config):
        prompts, file = _prompts(config, model, asked, answer, question)
        ids = prompts.ids((), question)
    with closing(_conversation(config, model, load, cache, answer, prompts, file, len(ids))) as conversation:
        conversation.answer_once(question, ids)


@app.command()
@with_groups
def chat(
    model: ModelOptions, load: LoadOptions, asked: PromptOptions, answer: AnswerOptions, cache: CacheOptions
) -> None:
    """Talk about a document, which is read once. Piped input has a question on each line."""
    if not answer.max_new_tokens:
        raise text.MalformedError("A chat needs --max-new-tokens of 1 or more. With 0, `generate` only reads.")
    if loading.world_size() > 1:
        raise ValueError("A chat cannot run under torchrun, whose ranks do not share stdin. Use `generate`.")
    if Path("-") in (asked.prompt_file or ()):
        raise ValueError("The document cannot come from stdin in a chat. Pass a file.")
    first, is_typed = text.checked(asked.prompt or "", "--prompt"), sys.stdin.isatty()
    config = loading.read_config(model)
    with _advising(config):
        prompts, file = _prompts(config, model, asked, answer, None)
        length = len(prompts.ids((), first))
    saved = [] if file is None else file.read_turns()
    # A script that names its document gets the same answers at every run.
    turns = saved if is_typed or not asked.prompt_file else []
    if file is not None and not file.is_writable and prompts.document_ids is None:
        text.warn(f"{file.path} holds more than this document, so it is left as it is, without this conversation.")
        turns, keeps_turns = [], False
    else:
        keeps_turns = file is not None and turns == saved
    with closing(_conversation(config, model, load, cache, answer, prompts, file, length)) as conversation:
        conversation.start_chat(turns, keeps_turns=keeps_turns)
        if is_typed:
            from kvoffload.cli import terminal  # prompt_toolkit takes a tenth of a second to import.

            terminal.chat(conversation, first)
        else:
            for question in itertools.chain(filter(None, [first]), text.piped_questions()):
                conversation.ask(question)
        conversation.end_chat()


@app.command()
@with_groups
def serve(model: ModelOptions, load: LoadOptions, store: StoreOptions, options: ServerOptions) -> None:
    """Answer OpenAI clients, and remember their prompts."""
    if not is_serve_available():
        raise ImportError("Serving needs more packages. In a clone of kvoffload, run: pip install '.[serve]'")
    if loading.world_size() > 1:
        raise ValueError("The server cannot run under torchrun. One process uses all the GPUs.")
    from kvoffload.cli import server

    config = loading.read_config(model)
    _check_decoder_only(config, model)
    limit = context_length(config)
    if limit is not None and (options.max_model_len or 0) > limit:
        longer = " --yarn extends that." * takes_yarn(config)
        raise ValueError(
            f"--max-model-len is {options.max_model_len:,}, but this model reads at most {limit:,}.{longer}"
        )
    server.serve(server.Job(model, load, store, options.max_model_len or limit), options)


@app.command()
@with_groups
def plan(
    model: ModelOptions,
    tokens: Annotated[int, typer.Option(min=1, help="The longest sequence, prompt and answer together.")],
    batch_size: Annotated[int, typer.Option(min=1)] = 1,
    max_memory: Annotated[
        str | None, typer.Option(help="Like 0=8GiB,1=24GiB,cpu=64GiB,disk=100GiB. By default, what is free.")
    ] = None,
    offload_folder: Annotated[Path | None, typer.Option(help="Count on the free space in this folder.")] = None,
    kv_dtype: Annotated[Literal["int8"] | None, typer.Option(help="Lossy 8-bit KV.")] = None,
    json: Annotated[bool, typer.Option("--json", help="Print the plan as JSON.")] = False,
) -> None:
    """Show what fits where, and how fast it could be. No weights are loaded."""
    sizes = None if max_memory is None else parse_max_memory(max_memory)
    result = loading.plan_for(
        loading.read_config(model),
        tokens=tokens,
        batch_size=batch_size,
        max_memory=sizes,
        dtype=model.dtype,
        quantization=model.quantization,
        kv_dtype=kv_dtype,
        offload_folder=offload_folder,
    )
    print(result.to_json() if json else result)


def main() -> None:
    try:
        app(prog_name="kvoffload")
    except text.REFUSALS as error:
        text.warn(f"kvoffload: {text.in_flags(error)}")
        sys.exit(2 if isinstance(error, text.MalformedError) else 1)
    finally:
        if torch.distributed.is_available() and torch.distributed.is_initialized():
            torch.distributed.destroy_process_group()


def _check_decoder_only(config: PreTrainedConfig, model: ModelOptions) -> None:
    if config.is_encoder_decoder:
        raise ValueError(f"{model.model} is an encoder-decoder model. The command takes decoder-only ones.")


def _prompts(
    config: PreTrainedConfig, model: ModelOptions, asked: PromptOptions, answer: AnswerOptions, question: str | None
) -> tuple[Prompts, CacheFile | None]:
    """Reads all of the user's input, so that a mistake in it is found before the weights are loaded."""
    _check_decoder_only(config, model)
    paths, limit = asked.prompt_file or [], context_length(config)
    if Path("-") in paths and loading.world_size() > 1:
        raise ValueError("The document cannot come from stdin under torchrun. Pass a file.")
    opening = Preamble(
        text.read_documents(paths, limit) or None,
        None if asked.system is None else text.checked(asked.system, "--system"),
        asked.raw,
        parse_template_kwargs(asked.chat_template_kwargs),
    )
    tokenizer = AutoTokenizer.from_pretrained(model.model)
    if opening.template_kwargs and (asked.raw or tokenizer.chat_template is None):
        raise ValueError("--chat-template-kwargs needs a chat template, which --raw or this model leaves out.")
    prompts = Prompts(tokenizer, opening, limit, answer.max_new_tokens)
    if asked.cache_file is None:
        return prompts, None
    path = asked.cache_file.expanduser()
    if path.exists() and any(other.exists() and other.samefile(path) for other in paths):
        raise ValueError(f"{path} is the document, so it cannot be the --cache-file too.")
    if loading.world_size() > 1:
        path = path.with_name(f"{path.name}.rank{loading.rank()}of{loading.world_size()}")
    file = CacheFile(path, asked.overwrite)
    return file.resume(prompts, question), file


def _conversation(
    config: PreTrainedConfig,
    model: ModelOptions,
    load: LoadOptions,
    cache: CacheOptions,
    answer: AnswerOptions,
    prompts: Prompts,
    file: CacheFile | None,
    prompt_tokens: int,
) -> Conversation:
    if answer.quiet:
        logging.disable_progress_bar()
    loaded = loading.load_model(config, model, load, cache, tokens=prompt_tokens + answer.max_new_tokens)
    if answer.seed is not None:
        torch.manual_seed(answer.seed)
    held = OffloadedCache(
        loaded, budget=cache.sizes, decode=cache.decode, offload_folder=cache.offload_folder, kv_dtype=cache.kv_dtype
    )
    return Conversation(loaded, held, prompts, answer, file, cache.drafts)


@contextmanager
def _advising(config: PreTrainedConfig) -> Iterator[None]:
    try:
        yield
    except TooLongError as error:
        longer = "extend the context with --yarn" if takes_yarn(config) else "use a model with a longer context"
        raise TooLongError(f"{error} Shorten the prompt, lower --max-new-tokens, or {longer}.") from None
