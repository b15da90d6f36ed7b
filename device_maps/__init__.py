"""Which device holds what: the resolver for cache layers, memory limits, and the planner."""

from device_maps.planner import plan
from device_maps.plans import Plan

__all__ = ["Plan", "plan"]
