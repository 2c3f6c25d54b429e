"""Attention-level speculation (ALSpec, ICML 2025): two devices that replay one plan.

The names in `__all__` are public. They record ops on a `Script`; the ops that they take are a plan's, whose
fields are internal and may change. docs/distributed.md describes the feature. A layer reads:

    sync_before_spec(script.roles, script.flags)
    sync_cache(script.roles, write, carried)
    speculative_flash_decode(script.roles, script.flags, attention, window, tolerance)
    with skip(script.flags):
        script.run(*rest)

Each device has a role, which is the device that it sends to or -1 for the receiver, and a skip flag. A step
begins with the roles (1, -1) and the flags (0, 0).

- `sync_before_spec` exchanges the flags, takes the `next_roles` and clears the flags. It comes before each
  attention, and after the last layer.
- `sync_cache` has both devices cache the sender's new keys and values, which travel as an all-reduce in which
  the receiver's are zero. The residual, and whatever else is `carried`, is in the same message.
- In `speculative_flash_decode`, the sender posts its guess at once, finishes exact attention, and sets its
  flag if the guess was close. The receiver runs on from the guess.
- A device whose flag is 1 runs none of the ops inside `skip`. The three above need both devices, and stand
  outside it.

A row takes the guess if |guess - exact| <= tolerance * |exact|, in the 2-norm over all its heads and before
the output projection. The last window reaches back to the start of a page. Each row is tested alone, so the
bits depend on no batch or placement, but a device skips only when all rows hit. That is rare for a tree,
which is why `draft=auto` means off. The logits come from the device that ends with the main path.

A step that holds an exact row cannot skip. In one process it runs on all threads, and its new slots are
copied to the second cache; two ranks each run it themselves. Two pools share a memory bus, so the receiver
rests in a layer that has missed eight times running, until its next hit.

Between ranks, messages are JSON and raw numbers, never pickles. Gloo carries them, on the interface that
GLOO_SOCKET_IFNAME picks, and NCCL the tensors on a GPU. Rank 0 sends a heartbeat four times in each
`device_timeout`, and a rank waits ten timeouts for the other to load. Rank 1 ignores SIGTERM and SIGINT while
it follows, so that rank 0 can finish its answers.
"""

from forerun.mesh.roles import next_roles
from forerun.mesh.script import Script, skip, speculative_flash_decode, sync_before_spec, sync_cache

__all__ = ["Script", "next_roles", "skip", "speculative_flash_decode", "sync_before_spec", "sync_cache"]
