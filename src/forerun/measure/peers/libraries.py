"""Other libraries as arms of a benchmark that gives them texts or pictures. Each runs in its own process."""

import sys
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

from forerun.errors import ForerunError
from forerun.measure.child import Child
from forerun.measure.peers import place_of
from forerun.measure.settings import LibrarySettings

_WORKER = Path(__file__).with_name("library_worker.py")
_FINALISTS = 3  # of a peer's settings, which get a second try


class TimedResult(NamedTuple):
    seconds: float
    result: Any


class LibrarySetup(NamedTuple):
    python: str
    library: str
    model: str


def library_setups(model: str, settings: LibrarySettings) -> list[LibrarySetup]:
    """llama.cpp is an arm for each of its files. A bad peer is refused before anything is loaded."""
    setups = []
    for name in dict.fromkeys(settings.peer or ()):
        if name == settings.LIBRARY:
            if find_spec(name.replace("-", "_")) is None:
                raise ForerunError(f"{name} is not installed here; run `pip install {name}`")
            setups.append(LibrarySetup(sys.executable, name, model))
        elif isinstance(python := place_of(name), str):
            setups += [LibrarySetup(python, "llama.cpp", file) for file in settings.peer_file or [model]]
        else:
            raise ForerunError(f"this benchmark compares with packages, and {name} is a server")
    for setup in setups:
        if setup.library == "llama.cpp" and not Path(setup.model).is_file():
            raise ForerunError(f"llama.cpp needs a GGUF file, and {setup.model} is none; give --peer-file")
    return setups


class PeerLibrary:
    def __init__(self, module: str, setup: LibrarySetup, threads: int) -> None:
        self._child = Child(f"the peer {setup.library}", [setup.python, str(_WORKER)])
        try:
            found = self._child.ask(module=module, library=setup.library, model=setup.model, threads=threads)
        except BaseException:
            self.close()
            raise
        self.name: str = found["name"]
        self._settings: list[dict[str, Any]] = found["settings"]
        self._setting = self._settings[0]

    @property
    def setting(self) -> str:
        return ", ".join(f"{name} {value}" for name, value in self._setting.items())

    def settle(self, **work: Any) -> None:
        """Finds its fastest setting for such work."""

        def seconds(setting: dict[str, Any]) -> float:
            self._setting = setting
            return self.run(**work).seconds

        self._setting = min(sorted(self._settings, key=seconds)[:_FINALISTS], key=seconds)

    def run(self, **work: Any) -> TimedResult:
        return TimedResult(**self._child.ask(**work, **self._setting))

    def close(self) -> None:
        self._child.close()
