"""A simulated CUDA machine, on which unmodified GPU code runs and has its ordering checked.

Every op computes at once on the CPU, so values are real. What a GPU would overlap is modelled with vector
clocks, and accesses that nothing orders are reported as races.
"""

from .machine import Machine
from .profiles import PROFILES
from .races import RaceError
from .timeline import Launch

__all__ = ["PROFILES", "Launch", "Machine", "RaceError"]
