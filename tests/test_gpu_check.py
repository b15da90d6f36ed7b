"""GPU time is rare, so the command that spends it is rehearsed on the simulator, with what can go wrong."""

import json
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest

from benchmarks import decoding, gpu, gpu_check, report
from kvoffload import BudgetError

GIB = 2**30
pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the added parts reach their processes by a fork")

# The real command, on a machine without a network or the packages for development, and with some parts that go wrong.
COMMAND = """
import os, signal, socket, sys, time
sys.modules.update(dict.fromkeys(["bitsandbytes", "fastapi", "matplotlib", "openai", "prompt_toolkit", "xdist"]))
def connect(*args):
    raise AssertionError("the check used the network")
socket.socket.connect = connect
from benchmarks import gpu, gpu_check

def after_a_row(action):
    def suite(scale):
        yield {"kept": 1}
        action()
    return suite

if "--all" not in sys.argv:
    gpu.GPU_SUITES["raises"] = after_a_row(lambda: 1 / 0)
    gpu.GPU_SUITES["is_killed"] = after_a_row(lambda: os.kill(os.getpid(), signal.SIGKILL))
    gpu.GPU_SUITES["hangs"] = after_a_row(lambda: time.sleep(600))
    gpu.GPU_SUITES["passes"] = after_a_row(lambda: None)
gpu_check.main()
"""
TESTS = """
import os, pytest
pytestmark = pytest.mark.gpu
def test_fails():
    assert 2 + 2 == 5
def test_crashes():
    os._exit(3)
def test_passes():
    pass
"""


def check(path, *arguments):
    command = [sys.executable, "-c", COMMAND, "--rehearse", "--json", path, *arguments]
    environment = os.environ | {"PYTEST_ADDOPTS": ""}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE, text=True)
    return result, json.loads(path.read_text())


def test_a_rehearsal_runs_every_part(tmp_path):
    # The simulator runs every GPU test's body anyway, so one of them shows that the command runs them.
    one_test = "tests/test_devices.py::test_weights_on_the_cpu_and_on_disk_with_compile_asked_for"
    result, results = check(tmp_path / "new" / "check.json", "--all", "--tests", one_test)
    assert {name: each["failure"] for name, each in results.items() if each["failure"] or not each["rows"]} == {}
    assert set(results) == {"tests", *report.find("GPU_SUITES")}
    assert {row["outcome"] for row in results["tests"]["rows"]} == {"passed"}
    assert (result.returncode, "SIMULATED" in result.stdout) == (0, True)
    assert {path.name for path in (tmp_path / "new").iterdir()} == {"check.json", "prefetch-trace.json.gz"}


def test_the_gpu_tests_import_no_package_that_a_gpu_machine_may_lack():
    optional = re.compile(r"^(?:import|from) (bitsandbytes|fastapi|hypothesis|openai|peft|PIL)\b", re.MULTILINE)
    files = gpu_check.files_with_gpu_tests()
    assert {"test_offload.py", "test_nccl.py"} <= {path.name for path in files}
    assert [path.name for path in files if optional.search(path.read_text())] == []


def test_a_failure_a_kill_or_a_hang_loses_nothing(tmp_path):
    (tmp_path / "test_some.py").write_text(TESTS)
    (path := tmp_path / "check.json").write_text(json.dumps({"from_an_earlier_run": {"rows": [1]}}))
    parts = ["tests", "raises", "is_killed", "hangs", "passes"]
    result, results = check(path, *parts, "--seconds", "30", "--tests", tmp_path / "test_some.py")
    assert results["from_an_earlier_run"] == {"rows": [1]}
    assert [row["outcome"] for row in results["tests"]["rows"]] == ["failed", "did not finish", "passed"]
    assert "2 + 2" in str(results["tests"]["tracebacks"])
    assert "2 + 2" in result.stdout
    for name, failure in [("raises", "ZeroDivisionError"), ("is_killed", "-9"), ("hangs", "time limit")]:
        assert results[name]["rows"] == [{"kept": 1}]
        assert f"{name}: kept 1" in result.stdout
        assert failure in results[name]["failure"]
    assert results["passes"]["failure"] is None
    assert result.returncode == 1
    assert result.stdout.rstrip().endswith("gpu_check tests raises is_killed hangs")


def test_one_contender_is_held_at_a_time_and_its_failure_spares_the_others(machine, monkeypatch):
    caches, held, fill = [], [], decoding.fill

    def counting_fill(cache, *arguments):
        held.append(sum(other() is not None for other in caches))
        caches.append(weakref.ref(cache))
        if len(caches) == 2:
            raise BudgetError("no memory")
        return fill(cache, *arguments)

    monkeypatch.setattr(decoding, "fill", counting_fill)
    rows = []
    with pytest.raises(Exception, match=r"failed|no memory"):
        rows.extend(gpu.offloaded_decoding(gpu.TOY))
    machine.races.clear()  # transformers' offloaded caches have races of their own.
    assert held == [0] * 5
    assert sum("ms a token" in row for row in rows) == 4


@pytest.mark.parametrize(("vram", "ram"), [(5.5, 6), (7.5, 12), (7.5, 60), (15, 11), (23, 28), (78, 30), (78, 120)])
def test_the_scale_fits_the_machine(vram, ram):
    scale = gpu.Scale.fitting(int(vram * GIB), int(ram * GIB))
    model = gpu.llama(device="meta", **dict(scale.model))
    config, weights = model.config, model.get_memory_footprint()
    kv = scale.tokens * config.num_hidden_layers * 2 * config.num_key_value_heads * config.head_dim * 2
    assert weights + kv < 0.75 * vram * GIB
    assert weights + scale.room < vram * GIB
    assert 4.4 * kv < ram * GIB
    assert scale.budget == kv // 16
    if ram == 120:
        assert (config.num_hidden_layers, config.vocab_size, scale.tokens) == (32, 128_256, 131_072)


def test_the_benchmarks_command_finds_the_suites_that_modules_list():
    from benchmarks.__main__ import ON_A_GPU, ON_THE_CPU

    assert ON_THE_CPU["launches"] is gpu.simulated_launches
    assert {"gpu_decoding", "gpu_fragmentation"} <= set(ON_A_GPU)
    assert all(suite.__doc__ for suite in (ON_THE_CPU | ON_A_GPU).values())
