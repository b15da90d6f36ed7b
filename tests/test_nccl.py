"""A pipeline under real NCCL, which the simulator does not have."""

import os
import subprocess
import sys
from contextlib import ExitStack

import pytest
import torch

from tests.ranks import LOOPBACK, ROOT


@pytest.mark.gpu
@pytest.mark.skipif(not (torch.cuda.is_available() or os.environ.get("KVOFFLOAD_REHEARSAL")), reason="needs a GPU")
@pytest.mark.skipif(sys.platform != "linux", reason="NCCL needs Linux")
def test_two_ranks_match_the_unsplit_model_and_fail_together(tmp_path):
    has_two = torch.cuda.device_count() > 1
    with ExitStack() as running:
        ranks = []
        for rank in "01":
            own = {"RANK": rank, "LOCAL_RANK": rank if has_two else "0", "WORLD_SIZE": "2", "NCCL_SOCKET_IFNAME": "lo"}
            if not has_two:  # NCCL lets two ranks share a GPU only if it takes them to be on different hosts.
                own |= {"NCCL_HOSTID": f"host-{rank}", "NCCL_IB_DISABLE": "1"}
            command = [sys.executable, "-m", "tests.ranks.nccl", str(tmp_path)]
            ranks.append(running.enter_context(subprocess.Popen(command, cwd=ROOT, env=os.environ | LOOPBACK | own)))
            running.callback(ranks[-1].kill)
        assert [rank.wait(120) for rank in ranks] == [0, 0]
