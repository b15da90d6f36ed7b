"""Speed and memory against the length of the context."""

import json
from pathlib import Path

from matplotlib.figure import Figure

_STYLES = {"OffloadedCache": "o-", "StaticCache": "s--", "DynamicCache": "x:"}


def draw(results: Path, path: Path) -> None:
    result = json.loads(results.read_text())["context"]
    rows = result["rows"]
    figure = Figure(figsize=(9, 3.4), layout="constrained")
    speed, memory = figure.subplots(1, 2)
    for name, style in _STYLES.items():
        ran = [row for row in rows if isinstance(row[name], list)]
        tokens = [row["tokens"] / 1024 for row in ran]
        speed.plot(tokens, [1e3 / row[name][0] for row in ran], style, label=name)
        memory.plot(tokens, [row[f"{name} MiB"] for row in ran], style, label=name)
    speed.set(xlabel="Context (K tokens)", ylabel="Tokens/s", yscale="log")
    memory.set(xlabel="Context (K tokens)", ylabel="Peak memory of decoding (MiB)")
    speed.legend()
    figure.suptitle(f"Llama-3.1-8B's attention in four thin layers, bf16, {result['machine']['threads']} CPU threads")
    figure.savefig(path, dpi=110)
