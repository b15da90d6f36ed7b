"""Measurements that need a process of their own."""

import json
import os
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

ROOT = Path(__file__).parents[1]


def in_fresh_process(function: Callable[..., Any], *arguments: Any, **environment: str) -> Any:
    """The result of a module-level function. Arguments and result must be JSON."""
    program = f"""
import json, torch, transformers, {function.__module__} as module
transformers.logging.disable_progress_bar()
with torch.no_grad():
    print(json.dumps(module.{function.__name__}(*{arguments!r})))
"""
    output = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=os.environ | environment)
    return json.loads(output.splitlines()[-1])
