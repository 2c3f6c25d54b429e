"""A second CPU backend in place of the card. A split then has the very bits of the whole model on the CPU."""

from forerun.backends.cuda import choice
from forerun.backends.split import CpuStretches
from forerun.runtime import split


def cpu_as_card(patch, free=1 << 40):
    """Use `device="cuda"` with a share that is less than the whole model."""
    patch.setattr(choice, "obstacle", lambda: None)
    patch.setattr(choice, "interpreted", lambda: False)
    patch.setattr(choice, "free_bytes", lambda: free)
    patch.setattr(split, "card_backend", lambda part, capacity: CpuStretches.of(part, capacity, 1))
    patch.setattr(split, "card_activation_bytes", lambda part, capacity: 0)
