"""GPU time is rare, so the command that spends it is rehearsed whole on the simulator."""

import json
import subprocess
import sys
from pathlib import Path


def test_a_rehearsal_runs_every_part(tmp_path):
    command = [sys.executable, "-m", "benchmarks.gpu_check", "--rehearse", "--all", "--json", tmp_path / "check.json"]
    result = subprocess.run(command, cwd=Path(__file__).parents[1], stdout=subprocess.PIPE, text=True)
    results = json.loads((tmp_path / "check.json").read_text())
    assert {name: each["failure"] for name, each in results.items() if each["failure"] or not each["rows"]} == {}
    assert (result.returncode, len(results)) == (0, 5)
    assert "passed" in results["tests"]["rows"][0]["result"]
    assert result.stdout.rstrip().endswith("|")
    assert "SIMULATED" in result.stdout
