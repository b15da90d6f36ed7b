"""The memory behind the compute devices, which several sequences can share."""

from pathlib import Path

import torch

CPU = torch.device("cpu")


class Pool:
    """What forks have in common. It can outlive any one of them."""

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
