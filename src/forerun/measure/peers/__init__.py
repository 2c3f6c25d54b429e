"""Engines to compare with."""

import os
import shutil
import sys
from collections.abc import Callable
from functools import partial
from importlib.util import find_spec

from forerun.errors import ForerunError
from forerun.measure.peers.package import PackagePeer
from forerun.measure.peers.peer import Peer, PeerSetup
from forerun.measure.peers.server import ServerPeer, loopback_address

__all__ = ["Peer", "PeerSetup", "find_peer"]


def find_peer(name: str) -> Callable[[PeerSetup], Peer]:
    """What starts the peer. A bad name is refused here, before anything is loaded or connected to."""
    if "://" in name:
        return partial(ServerPeer, loopback_address(name))
    if name == "llama.cpp":
        if find_spec("llama_cpp") is None:
            raise ForerunError(
                "llama_cpp is not installed here; run `pip install llama-cpp-python`, "
                "or give the path of a Python that has it"
            )
        return partial(PackagePeer, sys.executable)
    if python := shutil.which(os.path.expanduser(name)):
        return partial(PackagePeer, python)
    raise ForerunError(
        f"peer must be llama.cpp, the path of a Python that has llama_cpp, or an http:// URL, not {name!r}"
    )
