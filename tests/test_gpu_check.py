"""GPU time is rare, so the command that spends it is rehearsed whole on the simulator."""

import json
import os
import subprocess
import sys
from pathlib import Path


def test_a_rehearsal_runs_every_part(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--all", "--json", tmp_path / "check.json"]
    # The simulator runs every GPU test's body anyway, so one file of them shows that the command runs them.
    environment = os.environ | {"PYTEST_ADDOPTS": "tests/test_cuda_graphs.py"}
    result = subprocess.run(command, cwd=Path(__file__).parents[1], env=environment, stdout=subprocess.PIPE, text=True)
    results = json.loads((tmp_path / "check.json").read_text())
    assert {name: each["failure"] for name, each in results.items() if each["failure"] or not each["rows"]} == {}
    assert (result.returncode, len(results)) == (0, 5)
    assert "passed" in results["tests"]["rows"][0]["result"]
    assert result.stdout.rstrip().endswith("|")
    assert "SIMULATED" in result.stdout
