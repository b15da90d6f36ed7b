"""`transformers serve` with our model loader. The protocol, templates and tool calls are all its own.

It runs the model in a second process, to which it sends the loader. That is where kvoffload is enabled.
"""

import logging
import os
import re
import signal
import socket
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from ipaddress import ip_address
from typing import Any
from unittest.mock import patch

import torch
from fastapi import FastAPI, Request
from fastapi.responses import JSONResponse
from transformers import PreTrainedConfig, PreTrainedModel

import kvoffload
from device_maps import compat
from kvoffload import BudgetError, KVOffloadError, PrefixStore
from kvoffload.cli import loading, text
from kvoffload.cli.options import LoadOptions, ModelOptions, ServerOptions, StoreOptions
from kvoffload.cli.prompts import parse_template_kwargs
from kvoffload.cli.served import Requests

Serve: Any = compat.server_module("serve", "Serve.run").Serve
ModelLoader: Any = compat.server_module("serving.model_manager", "ModelLoader.load_model_and_processor").ModelLoader
GenerationState: Any = compat.server_module("serving.utils", "GenerationState.context_length").GenerationState
_routes = compat.server_module("serving.server", "build_server")

# What the weights are placed for where neither the model nor the user sets a limit.
_UNLIMITED_TOKENS = 32_768


@dataclass(frozen=True)
class Job:
    """All that the model's process needs to know."""

    model: ModelOptions
    load: LoadOptions
    store: StoreOptions
    most_tokens: int | None


def serve(job: Job, options: ServerOptions) -> None:
    """Answers requests until Ctrl-C or SIGTERM."""
    parse_template_kwargs(options.chat_template_kwargs)
    _check_address(options.host, options.port)
    # Dying of the signal would take the model's process along, before it has written the last prompts to the folder.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    try:
        _Server(job, options)
    except RuntimeError as error:  # Whatever goes wrong in the model's process arrives as one.
        raise KVOffloadError(re.sub(r"^\w+Error: ", "", text.in_flags(error, "--folder"))) from error


class _Server(Serve):
    def __init__(self, job: Job, options: ServerOptions) -> None:
        self._job = job
        super().__init__(
            job.model.model,
            host=options.host,
            port=options.port,
            enable_cors=options.enable_cors,
            chat_template_kwargs=options.chat_template_kwargs,
        )

    def run(self) -> None:
        self.loader, self.generation_state = _Loader(self._job), _Limit(max_model_len=self._job.most_tokens)
        with patch.object(_routes, "build_server", partial(self._build, _routes.build_server)):
            super().run()

    def _build(self, stock: Callable[..., FastAPI], manager: Any, *handlers: object, **options: object) -> FastAPI:
        if (limit := self._job.most_tokens) is not None:
            engine = manager.get_engine(None)
            for name in ("generate_streaming", "generate_non_streaming"):
                setattr(engine, name, partial(_within, limit, compat.find(engine, name)))
        app = stock(manager, *handlers, **options)
        app.add_exception_handler(ValueError, _refuse)
        return app


def _within(
    limit: int, send: Callable[..., object], inputs: Any, settings: dict[str, Any], **options: object
) -> object:
    """Ends an answer at the context, which stock lets it outgrow. Its handler reads `settings` to say why it ended."""
    room, wanted = limit - inputs["input_ids"].shape[-1], settings["max_new_tokens"]
    if wanted is not None and (type(wanted) is not int or wanted < 1):  # Stock's parser fails on an empty answer.
        raise ValueError(f"The answer's most tokens must be a positive integer, not {wanted!r}.")
    settings["max_new_tokens"] = min(wanted or room, room)
    return send(inputs, settings, **options)


def _refuse(request: Request, error: Exception) -> JSONResponse:
    """Stock gives the cause as `detail` alone, of which the `openai` client shows only "Error code: 400"."""
    return JSONResponse({"detail": str(error), "error": {"message": str(error)}}, status_code=400)


class _Limit(GenerationState):
    def context_length(self, config: PreTrainedConfig) -> int | None:
        """Stock reads the checkpoint's `max_position_embeddings`, which leaves out what YaRN adds."""
        return self.max_model_len


class _Loader(ModelLoader):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._job = job

    def load_model_and_processor(self, model_id: str, on_progress: object = None) -> tuple[PreTrainedModel, object]:
        # Without this the server leaves torch one thread beside a GPU, and attention on the host needs them all.
        os.environ.setdefault("OMP_NUM_THREADS", str(torch.get_num_threads()))
        try:
            return _enabled_model(self._job), self.load_processor(model_id)
        except text.REFUSALS:
            logging.disable(logging.ERROR)  # The first process prints the message, and a traceback adds nothing.
            raise


def _enabled_model(job: Job) -> PreTrainedModel:
    # Each thread that has computed keeps a team of OpenMP threads until it ends. While there are more of those than
    # cores, they sleep between products, which on a small model makes every token take half as long again.
    with ThreadPoolExecutor(1) as loader:
        model, store = loader.submit(_load, job).result()
    model.generate = Requests(model.generate, store, job.store.drafts)

    def stop(*_: object) -> None:
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # It comes again when the first process exits.
        store.close()
        os._exit(0)  # A normal exit would wait to send results that nobody reads any more.

    signal.signal(signal.SIGTERM, stop)
    return model


def _load(job: Job) -> tuple[Any, PrefixStore]:
    options, tokens = job.store, job.most_tokens or _UNLIMITED_TOKENS
    try:
        model = loading.load_model(
            loading.read_config(job.model), job.model, job.load, options.for_plan, tokens=tokens, text_only=False
        )
    except BudgetError as error:
        raise BudgetError(f"{error} --max-model-len sets the longest request.") from None
    return model, kvoffload.enable(
        model, budget=options.sizes, folder=options.folder, decode=options.decode, kv_dtype=options.kv_dtype
    )


def _check_address(host: str, port: int) -> None:
    """The server itself would find a port in use only after it has loaded the model."""
    try:
        family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
        socket.create_server(address, family=family).close()
    except (OSError, UnicodeError) as error:
        raise OSError(f"Cannot listen on --host {host!r} --port {port}: {error}") from error
    if not ip_address(address[0]).is_loopback:
        text.warn(f"Other machines can reach {host}, and the server asks for no key.")
