"""Engines to compare with."""

import os
import re
import shutil
import sys
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec

from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.measure.peers.package import PackagePeer
from forerun.measure.peers.peer import Peer, PeerSetup
from forerun.measure.peers.server import ServerPeer, loopback_address
from forerun.options import Options

__all__ = [
    "Peer",
    "PeerSetup",
    "find_peer",
    "is_server",
    "peer_python",
    "require_same_weights",
    "single_peer",
    "split_lookup",
]

_LOOKUP_GUESSES = 2  # a step, as llama-cpp-python advises for a CPU


def is_server(name: str) -> bool:
    return "://" in name


def split_lookup(name: str) -> tuple[str, int]:
    """The peer, and the guesses a step that an ending of `+lookup` or `+lookup=N` asks of it."""
    found = re.fullmatch(r"(.+)\+lookup(?:=([1-9][0-9]?))?", name)
    if not found:
        return name, 0
    if is_server(name):
        raise ForerunError("a server speculates as it was started; give its URL without +lookup")
    return found[1], int(found[2] or _LOOKUP_GUESSES)


def require_same_weights(checkpoint: Checkpoint, options: Options) -> None:
    if checkpoint.format != "gguf" or options.weights != "auto":
        raise ForerunError("a peer must run the same weights; give a GGUF file, and leave weights as auto")


def single_peer(names: Sequence[str]) -> Callable[[PeerSetup], Peer] | None:
    if len(names) > 1 or any(split_lookup(name)[1] for name in names):
        raise ForerunError("these sections take one peer, without +lookup; for more, give --prompts")
    return find_peer(names[0]) if names else None


def find_peer(name: str) -> Callable[[PeerSetup], Peer]:
    """What starts the peer. A bad name is refused here, before anything is loaded or connected to."""
    if is_server(name):
        return partial(ServerPeer, loopback_address(name))
    return partial(PackagePeer, peer_python(name))


def peer_python(name: str) -> str:
    """The Python that has llama_cpp, for a peer that is no server."""
    if name == "llama.cpp":
        if find_spec("llama_cpp") is None:
            raise ForerunError(
                "llama_cpp is not installed here; run `pip install llama-cpp-python`, "
                "or give the path of a Python that has it"
            )
        return sys.executable
    if python := shutil.which(os.path.expanduser(name)):
        return python
    raise ForerunError(
        f"peer must be llama.cpp, the path of a Python that has llama_cpp, or an http:// URL, not {name!r}"
    )
