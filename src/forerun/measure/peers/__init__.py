"""Other engines, as arms of a benchmark."""

import os
import re
import shutil
import sys
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from importlib.util import find_spec
from typing import Protocol

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure.arm import Arm, Trial, TrialRequest
from forerun.measure.peers.package import PackagePeer, PeerSetup
from forerun.measure.peers.server import Address, ServerPeer, loopback_address
from forerun.models import open_checkpoint
from forerun.options import Options

_LOOKUP_GUESSES = 2  # a step, as llama-cpp-python advises for a CPU


class Peer(Arm, Protocol):
    def answer(self, request: TrialRequest, lookup: int) -> Trial:
        """Generates until the text ends, with `lookup` guesses a step if it can be told to make them."""

    def settle(self, prompt: list[int]) -> None:
        """Chooses its settings for a long prompt, in far less time than the prompt would take."""

    def describe(self) -> dict[str, str]:
        """Its `name`, and the `settings` that it has run with."""

    def close(self) -> None: ...


class Peers:
    """The peers that were asked for, by their arms' names. A bad one is refused before anything is loaded.

    In the benchmark of `drafting` they may look guesses up, and are numbered even when there is only one.
    """

    def __init__(
        self, names: Sequence[str] | None, model: str, options: Options, drafting: bool = False
    ) -> None:
        names = list(dict.fromkeys(names or ()))
        self.names = {f"peer {i}" if drafting or names[1:] else "peer": x for i, x in enumerate(names, 1)}
        split = {arm: split_lookup(name) for arm, name in self.names.items()}
        self.lookups = {arm: guesses for arm, (_, guesses) in split.items()}
        if any(self.lookups.values()) and not drafting:
            raise ForerunError("plain decoding takes peers without +lookup; for that, measure drafting")
        self.places = {arm: place_of(name) for arm, (name, _) in split.items()}
        if names and (open_checkpoint(model).format != "gguf" or options.weights != "auto"):
            raise ForerunError(
                "a peer must run the same weights; give a GGUF file, and leave weights as auto"
            )

    @contextmanager
    def started(self, engine: Engine, context: int, deep: bool = False) -> Iterator[dict[str, Peer]]:
        """A package's plain and lookup arms share one process, and so its prefill."""
        setup = PeerSetup(str(engine.path), engine.threads, context, engine.options.kv, deep)
        with ExitStack() as stack:
            places = dict.fromkeys(self.places.values())
            running = {x: stack.enter_context(closing(start_peer(x, setup))) for x in places}
            yield {arm: running[place] for arm, place in self.places.items()}


def start_peer(place: Address | str, setup: PeerSetup) -> Peer:
    return PackagePeer(place, setup) if isinstance(place, str) else ServerPeer(place, setup)


def split_lookup(name: str) -> tuple[str, int]:
    """The peer, and the guesses a step that an ending of `+lookup` or `+lookup=N` asks of it."""
    found = re.fullmatch(r"(.+)\+lookup(?:=([1-9][0-9]?))?", name)
    if not found:
        return name, 0
    if "://" in name:
        raise ForerunError("a server speculates as it was started; give its URL without +lookup")
    return found[1], int(found[2] or _LOOKUP_GUESSES)


def place_of(name: str) -> Address | str:
    """A server's address, or the Python that has llama_cpp."""
    if "://" in name:
        return loopback_address(name)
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
