"""Device memory and speed against the length of the context."""

import json
from pathlib import Path

from matplotlib.figure import Figure

from benchmarks.memory import BUDGET

_LINES = {
    "OffloadedCache": {"label": "kvoffload", "color": "C0", "marker": "o"},
    "DynamicCache": {"label": "DynamicCache", "color": "C3", "marker": "x", "linestyle": ":"},
    "StaticCache": {"label": "StaticCache", "color": "C1", "marker": "s", "linestyle": "--"},
    "offloaded": {"label": "DynamicCache, offloading", "color": "C2", "marker": "^", "linestyle": "--"},
}


def draw(results: Path, path: Path) -> None:
    suites, figure = json.loads(results.read_text()), Figure(figsize=(9, 3.4), layout="constrained")
    memory, speed = figure.subplots(1, 2)
    for axes, suite, value in [(memory, "memory", lambda mib: mib / 1024), (speed, "context", lambda ms: 1e3 / ms[0])]:
        for name, style in _LINES.items():
            if rows := [row for row in suites[suite]["rows"] if isinstance(row.get(name), list | float)]:
                axes.plot([row["tokens"] / 1024 for row in rows], [value(row[name]) for row in rows], **style)
        axes.set_xlabel("Context (K tokens)")
        axes.legend(fontsize="small", loc="lower left" if axes is speed else "upper left")
    threads = suites["context"]["machine"]["threads"]
    memory.set(title=f"GPU memory under a {BUDGET} budget (simulated)", ylabel="Peak beside the weights (GiB)")
    speed.set(title=f"Four thin layers, {threads} CPU cores (measured)", ylabel="Tokens/s", yscale="log")
    figure.suptitle("Decoding with Llama-3.1-8B's attention shape, bf16")
    figure.savefig(path, dpi=110)
