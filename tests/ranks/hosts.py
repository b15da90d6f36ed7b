"""Two hosts, as network namespaces joined by a cable that can be cut. Neither can reach anything else.

`python -m tests.ranks.hosts SCENARIO ...` runs scenarios of `tests.ranks.outages` with the product's own limit.
"""

import json
import os
import subprocess
import sys
import tempfile
import uuid
from contextlib import ExitStack, contextmanager
from pathlib import Path

from tests.ranks import ROOT

CABLE = "cable"
ADDRESSES = ("10.0.0.1", "10.0.0.2")


class NoNamespacesError(Exception):
    """This machine, or this user, cannot make them."""


def ip(arguments):
    subprocess.run(["ip", *arguments.split()], check=True, capture_output=True)


@contextmanager
def two_hosts():
    names = [f"kvoffload-{uuid.uuid4().hex[:8]}" for _ in ADDRESSES]
    with ExitStack() as undo:
        try:
            for name in names:
                ip(f"netns add {name}")
                undo.callback(ip, f"netns delete {name}")
            ip(f"link add name {CABLE} netns {names[0]} type veth peer name {CABLE} netns {names[1]}")
            for name, address in zip(names, ADDRESSES, strict=True):
                ip(f"-n {name} address add {address}/24 dev {CABLE}")
                ip(f"-n {name} link set dev {CABLE} up")
                ip(f"-n {name} link set dev lo up")
        except (OSError, subprocess.CalledProcessError) as error:
            raise NoNamespacesError(str(error)) from error
        yield names


def launch_on_hosts(folder, *scenarios, patience=None, seconds=240):
    """For each rank, its exit status and what each scenario returned."""
    environment = os.environ | {"GLOO_SOCKET_IFNAME": CABLE, "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    environment |= {"WORLD_SIZE": "2", "MASTER_ADDR": ADDRESSES[0], "MASTER_PORT": "29500"}
    command = [sys.executable, "-m", "tests.ranks.outages", str(folder), str(patience or 0), *scenarios]
    with two_hosts() as names, ExitStack() as running:
        ranks = []
        for rank, name in enumerate(names):
            own = environment | {"RANK": str(rank), "LOCAL_RANK": "0"}
            ranks.append(subprocess.Popen(["ip", "netns", "exec", name, *command], cwd=ROOT, env=own))
            running.enter_context(ranks[-1])
            running.callback(ranks[-1].kill)
        statuses = [rank.wait(seconds) for rank in ranks]
    return statuses, [json.loads((folder / f"{rank}.json").read_text()) for rank in range(2)]


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        print(json.dumps(launch_on_hosts(Path(folder), *sys.argv[1:], seconds=900), indent=1))
