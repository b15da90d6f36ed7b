"""The `openai` client against `kvoffload serve` on loopback."""

import base64
import contextlib
import io
import json
import os
import re
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import openai
import psutil
import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText, CLIPImageProcessorPil, LlavaProcessor
from transformers.cli.serving.utils import set_torch_threads_for_serving

from kvoffload.cli.options import LoadOptions, ModelOptions, StoreOptions
from kvoffload.cli.server import Job, _Loader
from tests import commands
from tests.commands import DOCUMENT
from tests.models import prompt, tiny_model, tiny_tokenizer
from tests.multimodal import vision_model

command, folder = commands.command, commands.folder

YARN = {"rope_type": "yarn", "factor": 2.0, "original_max_position_embeddings": 3000, "rope_theta": 10_000.0}
OPTIONS = ("--yarn", "2", "--budget", "5MiB")
CALL = '[{"name": "count", "arguments": {"of": "boats"}}]'
TOOLS = [{"type": "function", "function": {"name": "count", "parameters": {"type": "object"}}}]


def tokenizer():
    made = tiny_tokenizer()
    made.chat_template = (
        "{{ tools | tojson if tools }}{% for m in messages %}<turn>{{ m.role }}:{{ m.content }}"
        "{% for call in m.tool_calls %}{{ call.function.name }}{{ call.function.arguments }}{% endfor %}"
        "<end>{% endfor %}<turn>"
    )
    calls = {"open_pattern": r'\[(?=\{"name)', "close": "]", "repeats": True, "content": "json"}
    calls["transform"] = {"type": "function", "function": "{content}"}
    fields = {"tool_calls": calls, "content": {"close": "<end>", "content": "text"}}
    made.response_template = {"defaults": {"role": "assistant"}, "start_anchor": "<turn>", "fields": fields}
    return made


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


class Server:
    """`kvoffload serve model` in `home`, with a client."""

    def __init__(self, home, *arguments):
        self._log, self.port = home / f"{time.monotonic_ns()}.log", free_port()
        environment = os.environ | {"CUDA_VISIBLE_DEVICES": "", "PYTHONPATH": str(Path(__file__).parents[1])}
        environment["HF_HUB_OFFLINE"] = "1"
        words = [sys.executable, "-m", "kvoffload", "serve", "model", "--port", str(self.port), *arguments]
        with self._log.open("w") as log:
            self.process = subprocess.Popen(words, cwd=home, env=environment, stdout=log, stderr=log)
        direct = openai.DefaultHttpxClient(trust_env=False)
        url = f"http://127.0.0.1:{self.port}/v1"
        self.client = openai.OpenAI(base_url=url, api_key="none", max_retries=0, http_client=direct)

    def close(self):
        self.client.close()
        self.process.terminate()
        self.process.wait()

    @property
    def log(self):
        return self._log.read_text(errors="replace")

    def wait_for(self, pattern, since=0):
        deadline = time.monotonic() + 240
        while not (found := re.search(pattern, self.log[since:])):
            assert self.process.poll() is None, self.log
            assert time.monotonic() < deadline, self.log
            time.sleep(0.02)
        return found

    def ask(self, messages, generation=None, **options):
        extra = {"generation_config": json.dumps(generation)} if generation else {}
        options = {"max_tokens": 8, "temperature": 0} | options
        return self.client.chat.completions.create(model="model", messages=messages, extra_body=extra, **options)

    def last_prompt(self):
        """Its reused and its computed tokens."""
        return [int(n.replace(",", "")) for n in re.findall(r"([\d,]+) tokens reused, ([\d,]+) computed", self.log)[-1]]


@contextlib.contextmanager
def started(home, *arguments):
    with contextlib.closing(Server(home, *arguments)) as server:
        server.wait_for("Uvicorn running")
        yield server


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    home = tmp_path_factory.mktemp("served")
    tiny_model(max_position_embeddings=3000).save_pretrained(home / "model")
    tokenizer().save_pretrained(home / "model")
    return home


@pytest.fixture(scope="module")
def server(home):
    with started(home, *OPTIONS) as server:
        yield server


def user(content):
    return {"role": "user", "content": content}


def stock_answer(messages, **template):
    model, coder = tiny_model(max_position_embeddings=6000, rope_parameters=dict(YARN)), tokenizer()
    inputs = coder.apply_chat_template(messages, return_tensors="pt", **template)
    new = model.generate(**inputs, max_new_tokens=8)[0, -8:].tolist()
    return coder.parse_response(new, prefix=inputs["input_ids"][0].tolist())["content"]


def test_it_listens_on_loopback_only(server):
    listening = [one.laddr for one in psutil.Process(server.process.pid).net_connections() if one.status == "LISTEN"]
    assert listening == [("127.0.0.1", server.port)]
    assert [model.id for model in server.client.models.list()] == ["model"]


def test_a_streamed_answer_is_stocks(server):
    messages = [user(DOCUMENT)]
    pieces = [chunk.choices[0].delta.content or "" for chunk in server.ask(messages, stream=True)]
    assert "".join(pieces).strip() == stock_answer(messages)


def test_two_conversations_alternate_and_each_is_read_once(server):
    conversations = [[user(f"{name}: {DOCUMENT}")] for name in ("North", "South")]
    for turn in range(3):
        for messages in conversations:
            answer = (
                server.ask(messages, {"cache_implementation": "static"}, stop=["never said"]).choices[0].message.content
            )
            assert answer == stock_answer(messages)
            reused, computed = server.last_prompt()
            assert (reused > len(DOCUMENT) and computed < 50) if turn else computed > len(DOCUMENT)
            messages += [{"role": "assistant", "content": answer}, user("And then?")]


@pytest.mark.parametrize("stream", [False, True])
def test_a_tool_call_goes_out_and_its_result_comes_back(server, stream):
    messages, ids = [user(f"{stream}: {DOCUMENT}")], [1, *CALL.encode()]
    says_the_call = {"sequence_bias": [[ids[:end], 100.0 * end] for end in range(2, len(ids) + 1)]}
    reply = server.ask(messages, says_the_call, tools=TOOLS, max_tokens=len(CALL), stream=stream)
    parts = [chunk.choices[0].delta for chunk in reply] if stream else [reply.choices[0].message]
    (call,) = (call for part in parts for call in part.tool_calls or ())
    assert (call.function.name, json.loads(call.function.arguments)) == ("count", {"of": "boats"})

    function = {"name": "count", "arguments": {"of": "boats"}}
    result = {"role": "tool", "tool_call_id": call.id, "content": "12"}
    sent = {"role": "assistant", "tool_calls": [call.model_dump()]}
    expected = {"role": "assistant", "tool_calls": [{"function": function}]}
    answer = server.ask([*messages, sent, result], tools=TOOLS).choices[0].message.content
    assert answer == stock_answer([*messages, expected, result], tools=TOOLS)
    assert server.last_prompt()[0] > len(DOCUMENT) + len(CALL)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_hangs_up_stops_the_prefill_and_its_retry_goes_on(server, stream):
    messages, since = [user(f"{stream} {DOCUMENT * 16}")], len(server.log)  # Only YaRN makes the context this long.
    body = {"messages": messages, "stream": stream, "max_tokens": 8, "generation_config": '{"prefill_chunk_size": 1}'}
    data = json.dumps(body)
    head = f"Host: localhost\r\nContent-Type: application/json\r\nContent-Length: {len(data)}"
    with socket.create_connection(("127.0.0.1", server.port)) as client:
        client.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{data}".encode())
        read = int(server.wait_for(r"Reading the prompt.*\| (\d+)/", since)[1])
    server.wait_for("hung up", since)
    assert server.ask(messages).choices[0].message.content == stock_answer(messages)
    reused, computed = server.last_prompt()
    assert reused >= read - 16 > 0
    assert computed > 100


@pytest.mark.parametrize("stream", [False, True])
def test_a_prompt_past_the_context_or_no_room_for_an_answer_gets_a_400(server, stream):
    with pytest.raises(openai.BadRequestError, match="at most 6000"):
        server.ask([user("x" * 6000)], stream=stream)
    with pytest.raises(openai.BadRequestError, match="positive integer, not 0"):
        server.ask([user("x")], stream=stream, max_tokens=0)
    assert server.ask([user("Hello")]).choices[0].message.content == stock_answer([user("Hello")])


def test_a_request_past_the_budget_gets_a_400_and_costs_no_other_prompt(server):
    messages = [user(f"East: {DOCUMENT}")]
    server.ask(messages)
    with pytest.raises(openai.BadRequestError, match=r"budget.* --folder"):
        server.ask([user("West")], max_tokens=100_000)
    assert server.ask(messages).choices[0].message.content == stock_answer(messages)
    assert server.last_prompt()[0] > len(DOCUMENT) - 16
    assert "Traceback" not in server.log


def test_an_image_is_answered_up_to_the_limit_and_its_prompt_outlives_the_server(tmp_path):
    coder = tiny_tokenizer()
    coder.add_special_tokens({"additional_special_tokens": ["<image>"]})
    template = "{% for part in messages[0].content %}{{ part.text or '<image>' }}{% endfor %}<turn>"
    pixels = CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=16)
    settings = {"patch_size": 4, "vision_feature_select_strategy": "default", "num_additional_image_tokens": 1}
    processor = LlavaProcessor(pixels, coder, chat_template=template, **settings)
    processor.save_pretrained(tmp_path / "model")
    vision_model("llava").save_pretrained(tmp_path / "model")
    image, png = Image.radial_gradient("L").convert("RGB"), io.BytesIO()
    image.save(png, "png")
    url = f"data:image/png;base64,{base64.b64encode(png.getvalue()).decode()}"
    inputs = processor(images=image, text=f"<image>{DOCUMENT}<turn>", return_tensors="pt")
    output = AutoModelForImageTextToText.from_pretrained(tmp_path / "model").generate(**inputs, max_new_tokens=8)
    messages = [user([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": DOCUMENT}])]
    for is_restart in (False, True):
        with started(
            tmp_path, "--folder", "kv", "--budget", "disk=10MiB", "--max-model-len", str(output.shape[1])
        ) as server:
            (choice,) = server.ask(messages, max_tokens=1000).choices
            workers = psutil.Process(server.process.pid).children()
        assert choice.message.content == coder.decode(output[0, -8:], skip_special_tokens=True)
        assert choice.finish_reason == "length"
        assert (server.last_prompt()[0] > len(DOCUMENT) - 16) == is_restart
        assert server.process.returncode == 0
        assert not [one for one in psutil.wait_procs(workers, timeout=60)[1] if one.status() != "zombie"]


def test_a_client_that_hangs_up_during_the_answer_keeps_its_prompt(server):
    messages = [user(f"Up: {DOCUMENT}")]
    with server.ask(messages, {"suppress_tokens": [2, ord("[")]}, stream=True, max_tokens=3000) as chunks:
        next(chunk for chunk in chunks if chunk.choices[0].delta.content)
    assert server.ask(messages).choices[0].message.content == stock_answer(messages)
    assert server.last_prompt()[0] > len(DOCUMENT) - 16


def test_on_gpus_the_model_follows_the_plan_drafts_and_keeps_torchs_threads(machine, home, monkeypatch, capsys):
    stops, threads, drafters = [], [], commands.count_drafters(monkeypatch)
    monkeypatch.setattr(signal, "signal", lambda number, stop: stops.append(stop))
    monkeypatch.setattr(os, "_exit", lambda status: None)
    monkeypatch.setattr(os, "environ", {name: value for name, value in os.environ.items() if "OMP_" not in name})
    monkeypatch.setattr(torch, "set_num_threads", threads.append)
    job = Job(ModelOptions(str(home / "model")), LoadOptions(), StoreOptions(budget="20KiB", draft="on"), 3000)
    model, _ = _Loader(job).load_model_and_processor(job.model.model)
    set_torch_threads_for_serving(model.device)
    assert (model.device.type, threads) == ("cuda", [])
    output = model.generate(**prompt(100, device=model.device), max_new_tokens=4)
    assert output.tolist() == tiny_model().generate(**prompt(100), max_new_tokens=4).tolist()
    assert drafters.call_args.kwargs["is_forced"]
    assert "passes over offloaded KV" in capsys.readouterr().err
    stops[-1]()


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--max-model-len", "601"], "at most 600. --yarn"),
        (["--budget", "disk=1GiB"], "needs --folder"),
        (["--budget", "disk=lots", "--folder", "kv"], "not a size"),
        (["--chat-template-kwargs", "{"], "not JSON"),
        ([], "Cannot listen"),
    ],
)
def test_a_mistake_gets_one_line_before_the_model_loads(command, arguments, cause):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        status, _, err = command("serve", "--port", str(taken.getsockname()[1]), *arguments)
    assert status == (2 if cause in ("not a size", "not JSON") else 1)
    assert cause in err
    assert len(err.splitlines()) == 1
