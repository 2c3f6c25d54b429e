"""The list of the models on this machine.

Nothing is kept but the TOML file and the files' headers: each lookup reads the few folders that it needs,
so a model that another process pulls or removes shows at once.
"""

import hashlib
import logging
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import Protocol

from forerun.errors import ForerunError
from forerun.host.config import NamedModel, default_config, read_named_models
from forerun.host.entry import ModelEntry, Overrides, ReadOnlyModelError, UnknownModelError, with_files
from forerun.host.files import entry_at
from forerun.host.hub_models import HubModels, cached_spelling, remove_from_hub, remove_unfinished
from forerun.host.names import hub_spelling, key_of, not_on_the_hub
from forerun.host.ollama_store import OllamaStore, unreadable_stores
from forerun.host.pull import PullProgress, pull_from_hub
from forerun.load import hub_cache
from forerun.models.locate import HUB_GGUF, HUB_NAME

_LONGEST_NAME = 1000
_log = logging.getLogger("forerun")


class ModelStore(Protocol):
    def names(self) -> Iterable[str]:
        """All that may be models."""

    def entry(self, name: str) -> ModelEntry | None:
        """None if it has nothing of that name. It raises if what it has cannot be run."""


class Catalog:
    """The models that the TOML file names, those in the hub's cache and those in Ollama's store.

    A name is only ever compared with theirs. Any thread may call.
    """

    def __init__(self, config: Path | None = None, overrides: Overrides | None = None) -> None:
        self._overrides = overrides or Overrides()
        self._named = _ConfigModels(config)
        self._stores: list[ModelStore] = [self._named, HubModels(), OllamaStore()]

    @staticmethod
    def of(entries: Sequence[ModelEntry]) -> "Catalog":
        """Only these models."""
        return _FixedCatalog(entries)

    def entries(self) -> list[ModelEntry]:
        """The newest first."""
        return sorted(self._listed(lambda error: None), key=lambda entry: -entry.modified)

    def left_out(self) -> list[str]:
        """Why each model of the TOML file or of Ollama is not listed. The hub's cache holds all sorts."""
        reasons = [f"Ollama's store in {x} may not be read by this user" for x in unreadable_stores()]
        self._listed(lambda error: reasons.append(str(error)), [self._named, OllamaStore()])
        return reasons

    def find(self, name: str) -> ModelEntry | None:
        try:
            return self.get(name)
        except UnknownModelError:
            return None

    def get(self, name: str) -> ModelEntry:
        if len(name) > _LONGEST_NAME:
            raise UnknownModelError(f"there is no model {name!r:.200}; that is too long for a name")
        try:
            entry = _first(name, self._stores)
        except ForerunError as error:
            raise UnknownModelError(str(error)) from error
        if entry is None:
            raise UnknownModelError(f"there is no model {name!r:.200}; {self._advice(name)}")
        return self._overrides.over(entry)

    def resolve(self, model: str) -> ModelEntry:
        """What a name on the command line means. Unlike a request's, it may be a path or a download."""
        if not os.path.exists(os.path.expanduser(model)) and (named := self._named.table(model)):
            return self._overrides.over(self._named.applied(named, _typed(named.model)))
        return self._overrides.over(_typed(model))

    def pull(
        self, name: str, progress: Callable[[PullProgress], None], cancelled: Callable[[], bool]
    ) -> ModelEntry:
        """A model of the hub that is here already is brought up to date."""
        named = self._named.table(name)
        model = named.model if named else name
        with _reading():
            is_here = (named and os.path.isabs(model)) or OllamaStore().entry(model)
            path = None if is_here else pull_from_hub(model, progress, cancelled)
        fetched = (x for x in self._listed(lambda error: None, [HubModels()]) if x.source == str(path))
        entry = (next(fetched, None) if path and not named else None) or self.get(name)
        progress(PullProgress("success"))
        return entry

    def remove(self, name: str) -> str:
        """Deletes a model from the hub's cache, or else what was downloaded of it. It says which."""
        repository, _, tag = (spelled := cached_spelling(name)).partition(":")
        with _reading():
            if self._named.table(name):
                raise ReadOnlyModelError(f"{name} is named in {self._named.path.name}; take it out of there")
            found = self.find(name)
            # A bare repository means an unfinished pull before it means a GGUF model beside that.
            stands_in = found is not None and found.origin == "hub" and ":" in found.name and not tag
            if (found is None or stands_in) and remove_unfinished(repository, tag):
                return f"the unfinished download of {spelled}"
            entry = found or self.get(name)
            if entry.origin == "ollama":
                raise ReadOnlyModelError(
                    f"{entry.name} is in Ollama's store, which forerun only reads; use `ollama rm`"
                )
            if stands_in and len(tags := hub_cache.gguf_listing(repository).offer()) > 1:
                raise ForerunError(f"name one of its models, as in {repository}:TYPE: {', '.join(tags)}")
            remove_from_hub(entry)
        return entry.name

    def _listed(
        self, refused: Callable[[ForerunError], None], stores: Sequence[ModelStore] = ()
    ) -> list[ModelEntry]:
        """Of two models with one name, the earlier store's hides the other."""
        listed: dict[str, ModelEntry] = {}
        for store in stores or self._stores:
            names: list[str] = []
            with suppress(OSError):  # another process is removing a folder
                names.extend(store.names())
            for name in (x for x in names if key_of(x) not in listed):
                try:
                    if entry := _first(name, [store]):
                        listed.setdefault(key_of(entry.name), self._overrides.over(entry))
                except ForerunError as error:
                    refused(error)
        return list(listed.values())

    def _advice(self, name: str) -> str:
        names = {key_of(entry.name): entry.name for entry in self.entries()}
        tagged = [x for x in names if x.partition(":")[0] == key_of(name).partition(":")[0]]
        if close := tagged or get_close_matches(key_of(name), names, n=1, cutoff=0.8):
            return f"did you mean {names[close[0]]!r}?"
        return "`forerun list` shows those on this machine, and `forerun pull` adds one"


class _FixedCatalog(Catalog):
    def __init__(self, entries: Sequence[ModelEntry]) -> None:
        self._entries = {key_of(entry.name): entry for entry in entries}
        for entry in entries:
            if self._entries[key_of(entry.name)] is not entry:
                raise ForerunError(f"two of the models are named {entry.name}; name them in models.toml")

    def entries(self) -> list[ModelEntry]:
        return list(self._entries.values())

    def get(self, name: str) -> ModelEntry:
        for spelled in (name, hub_spelling(name)):
            if entry := self._entries.get(key_of(spelled)):
                return entry
        offered = ", ".join(entry.name for entry in self.entries())
        raise UnknownModelError(f"there is no model {name!r:.200}; this server has {offered}")

    def pull(
        self, name: str, progress: Callable[[PullProgress], None], cancelled: Callable[[], bool]
    ) -> ModelEntry:
        if (entry := self.find(name)) is None:
            raise self._fixed()
        progress(PullProgress("success"))
        return entry

    def remove(self, name: str) -> str:
        self.get(name)
        raise self._fixed()

    def _fixed(self) -> ReadOnlyModelError:
        return ReadOnlyModelError(
            "this server was started with its models named; start `forerun serve` with none to pull or remove"
        )


class _ConfigModels:
    """The TOML file's models. It is read again when it changes, and a faulty edit changes nothing."""

    def __init__(self, path: Path | None) -> None:
        self.path = path or default_config()
        self._stamp = self._changed()
        self._tables = read_named_models(self.path) if path or self._stamp else {}

    def names(self) -> list[str]:
        return [named.name for named in self._current().values()]

    def table(self, name: str) -> NamedModel | None:
        return self._current().get(key_of(name))

    def entry(self, name: str) -> ModelEntry | None:
        if (named := self.table(name)) is None:
            return None
        if os.path.isabs(named.model):
            if not os.path.exists(named.model):
                raise ForerunError(f"the file or folder of {named.name} is missing; mend {self.path.name}")
            return self.applied(named, entry_at(Path(named.model)))
        if base := _first(named.model, [HubModels(), OllamaStore()]):
            return self.applied(named, base)
        raise ForerunError(f"{named.name} needs {named.model}; run `forerun pull {named.name}`")

    def applied(self, named: NamedModel, base: ModelEntry) -> ModelEntry:
        return replace(
            named.overrides.over(base),
            name=named.name,
            origin="config",
            digest=hashlib.sha256(ascii((base.digest, named)).encode()).hexdigest(),
            system=base.system if named.system is None else named.system or None,
        )

    def _current(self) -> dict[str, NamedModel]:
        if (stamp := self._changed()) != self._stamp:
            try:
                self._tables = read_named_models(self.path) if stamp else {}
            except ForerunError as error:
                _log.warning("%s; going on with the file as it was", error)
            self._stamp = stamp
        return self._tables

    def _changed(self) -> tuple[int, int, int] | None:
        try:
            stat = self.path.stat()
        except OSError:
            return None
        return stat.st_ino, stat.st_mtime_ns, stat.st_size


def _first(name: str, stores: Sequence[ModelStore]) -> ModelEntry | None:
    """From the first store that can run it, unless the TOML file names it."""
    if key_of(name).startswith("hf.co/"):  # Ollama's own copy is listed under this name
        stores = sorted(stores, key=lambda store: isinstance(store, HubModels))
    failure = None
    for store in stores:
        try:
            with _reading():
                if entry := store.entry(name):
                    return entry
        except ForerunError as error:
            if isinstance(store, _ConfigModels):
                raise
            failure = failure or error
    if failure:
        raise failure
    return None


def _typed(model: str) -> ModelEntry:
    """A path, a model of Ollama's, or a hub name, which the engine downloads if it must."""
    if os.path.exists(path := os.path.expanduser(model)):
        return replace(entry_at(Path(path)), source=model)
    spelled, cached = cached_spelling(model), None
    with suppress(ForerunError, OSError):
        cached = HubModels().entry(model)
    if (cached is None or key_of(model).startswith("hf.co/")) and (entry := _first(model, [OllamaStore()])):
        return entry
    if cached:
        return replace(cached, name=spelled, source=spelled, origin="argument")
    if (HUB_NAME.fullmatch(spelled) and "/" in spelled) or HUB_GGUF.fullmatch(spelled):
        return with_files(ModelEntry(spelled, spelled), ())
    if ":" in os.path.splitdrive(model)[1] and HUB_NAME.fullmatch(model.partition(":")[0]):
        raise not_on_the_hub(model)
    return with_files(ModelEntry(model, model), ())


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ForerunError(f"{error.filename}: {error.strerror}" if error.filename else str(error)) from error
