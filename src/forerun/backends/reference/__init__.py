"""The specification: every op in plain NumPy. The other backends are tested against it."""

from forerun.backends.reference.backend import ReferenceBackend

__all__ = ["ReferenceBackend"]
