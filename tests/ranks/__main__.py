"""One rank: `python -m tests.ranks FOLDER SCENARIO ...`. The ranks find each other through a file, not a port."""

import json
import os
import sys
import traceback
from pathlib import Path

import torch
import transformers

from tests.ranks import scenarios

folder, rank, size = Path(sys.argv[1]), int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
torch.distributed.init_process_group("gloo", (folder / "store").as_uri(), rank=rank, world_size=size)
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()
torch.set_grad_enabled(False)
report = {}
for name in sys.argv[2:]:
    function, *arguments = name.split(":")
    try:
        report[name] = getattr(scenarios, function)(folder, *arguments) or "passed"
    except Exception as error:
        traceback.print_exc()
        report[name] = f"{type(error).__name__}: {error}"
(folder / f"{rank}.json").write_text(json.dumps(report))
