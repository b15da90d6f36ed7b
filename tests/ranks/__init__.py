"""Runs scenarios on several gloo ranks, which talk over loopback only."""

import json
import os
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo", "OMP_NUM_THREADS": "1"}
_SECONDS = 240


def launch(folder, size, *scenarios):
    """For each rank, what each scenario returned, or the error that it raised. A killed rank reports nothing."""
    command = [sys.executable, "-m", "tests.ranks", str(folder), *scenarios]
    environment = os.environ | LOOPBACK | {"WORLD_SIZE": str(size), "CUDA_VISIBLE_DEVICES": ""}
    ranks = [
        subprocess.Popen(command, cwd=ROOT, env=environment | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank in range(size)
    ]
    try:
        for rank in ranks:
            rank.wait(_SECONDS)
    finally:
        for rank in ranks:
            rank.kill()
    reports = (folder / f"{rank}.json" for rank in range(size))
    return [json.loads(report.read_text()) if report.exists() else {} for report in reports]
