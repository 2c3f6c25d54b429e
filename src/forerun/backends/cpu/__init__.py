"""The native kernels: one call a step, with the GIL released."""

from forerun.backends.cpu.backend import CpuBackend, chosen_isa
from forerun.backends.cpu.compiler import activation_bytes

__all__ = ["CpuBackend", "activation_bytes", "chosen_isa"]
