"""Attention-level speculation (ALSpec, ICML 2025): two devices that replay one plan.

The names in `__all__` are public, and docs/distributed.md describes them.
"""

from forerun.mesh.roles import next_roles
from forerun.mesh.script import Script, skip, speculative_flash_decode, sync_before_spec, sync_cache

__all__ = ["Script", "next_roles", "skip", "speculative_flash_decode", "sync_before_spec", "sync_cache"]
