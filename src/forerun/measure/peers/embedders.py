"""Other libraries' embeddings, as arms of a benchmark. Each runs in a process of its own."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from forerun.errors import ForerunError
from forerun.measure.child import Child
from forerun.measure.peers import place_of
from forerun.measure.settings import SENTENCE_TRANSFORMERS, EmbedSettings

Calls = list[list[str]]

_WORKER = Path(__file__).with_name("embedding_worker.py")
_FINALISTS = 3  # of a peer's settings, which get a second try


class Embedded(NamedTuple):
    seconds: float
    vectors: NDArray[Any]


class EmbedderSetup(NamedTuple):
    python: str
    library: str
    model: str


def embedder_setups(model: str, settings: EmbedSettings) -> list[EmbedderSetup]:
    """llama.cpp is an arm for each of its files. A bad peer is refused before anything is loaded."""
    setups = []
    for name in dict.fromkeys(settings.peer or ()):
        if name == SENTENCE_TRANSFORMERS:
            if find_spec("sentence_transformers") is None:
                raise ForerunError(f"{name} is not installed here; run `pip install {name}`")
            setups.append(EmbedderSetup(sys.executable, name, model))
        elif isinstance(python := place_of(name), str):
            setups += [EmbedderSetup(python, "llama.cpp", file) for file in settings.peer_file or [model]]
        else:
            raise ForerunError(f"embeddings are compared with packages, and {name} is a server")
    for setup in setups:
        if setup.library == "llama.cpp" and not Path(setup.model).is_file():
            raise ForerunError(f"llama.cpp needs a GGUF file, and {setup.model} is none; give --peer-file")
    return setups


class PeerEmbedder:
    def __init__(self, setup: EmbedderSetup, threads: int) -> None:
        self._child = Child(f"the peer {setup.library}", [setup.python, str(_WORKER)])
        try:
            found = self._child.ask(library=setup.library, model=setup.model, threads=threads)
        except BaseException:
            self.close()
            raise
        self.name: str = found["name"]
        self._settings: list[dict[str, Any]] = found["settings"]
        self.setting = self._settings[0]

    def settle(self, calls: Calls) -> None:
        """Finds its fastest setting for this work."""

        def seconds(setting: dict[str, Any]) -> float:
            self.setting = setting
            return self.embed(calls).seconds

        self.embed(calls[:1])
        self.setting = min(sorted(self._settings, key=seconds)[:_FINALISTS], key=seconds)

    def embed(self, calls: Calls) -> Embedded:
        found = self._child.ask(calls=calls, setting=self.setting)
        return Embedded(found["seconds"], np.array(found["vectors"]))

    def close(self) -> None:
        self._child.close()
