"""`python -m tests.sweep [TYPE ...]`. A run over all types rewrites the table in docs/models.md."""

import os
import sys
import warnings
from pathlib import Path

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from tests.sweep.compare import BLOCK, NO_TOY, NOT_OFFLOADED, REFUSED, WHOLE, WRONG, verdict

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- Written by `make sweep` from here on. -->\n"


def table(verdicts):
    lines = [f"transformers {transformers.__version__}:", "", "| Result | Count | Model types |", "|---|---|---|"]
    for path in (BLOCK, WHOLE, NOT_OFFLOADED, REFUSED, WRONG, NO_TOY):
        names = [each.model_type for each in verdicts if each.path == path]
        lines.append(f"| {path} | {len(names)} | {', '.join(names)} |")
    return "\n".join(lines) + "\n"


def main():
    os.environ["USE_HUB_KERNELS"] = "NO"
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    warnings.simplefilter("ignore")
    verdicts = []
    for model_type in sys.argv[1:] or sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        verdicts.append(verdict(model_type))
        print(": ".join(filter(None, verdicts[-1]))[:300], flush=True)
    if not sys.argv[1:]:
        PAGE.write_text(PAGE.read_text().partition(MARKER)[0] + MARKER + "\n" + table(verdicts))
    sys.exit(any(each.path == WRONG for each in verdicts))


if __name__ == "__main__":
    main()
