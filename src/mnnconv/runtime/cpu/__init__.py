"""The CPU backend: it fuses a static graph, lays out its tensors, and turns it into commands for the C kernels."""

from mnnconv.runtime.cpu.backend import CpuBackend
from mnnconv.runtime.cpu.machine import Machine, half_format, instruction_sets, usable_cores

__all__ = ["CpuBackend", "Machine", "half_format", "instruction_sets", "usable_cores"]
