"""The draft that `auto` finds on the hub. It downloads and loads on the side, and joins between two steps."""

import atexit
import logging
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial

from forerun.backends.cpu import CpuBackend
from forerun.cache.disk.tier import DiskTier
from forerun.errors import ForerunError
from forerun.load import Checkpoint
from forerun.load.hub import HubError
from forerun.models import open_checkpoint
from forerun.options import Options
from forerun.runtime.loading import load_beside
from forerun.runtime.runner import Model, Runner
from forerun.speculate.download import NotAskedError, download_head, download_model
from forerun.speculate.draft_models import SmallModel
from forerun.speculate.drafters.base import Proposer

_log = logging.getLogger("forerun")


def obtainable(names: Sequence[str], target: Checkpoint) -> Iterator[Checkpoint]:
    """Those of these models that the cache holds or the hub delivers, one at a time."""
    for name in names:
        try:
            try:
                yield open_checkpoint(name, target, cached_only=True)
            except HubError:
                download_model(name)
                yield open_checkpoint(name, target, cached_only=True)
        except NotAskedError as error:
            _log.info("drafting without %s: %s", name, error)
        except ForerunError as error:
            dropped(name, error)


def dropped(name: str, cause: object) -> None:
    _log.warning("drafting without %s: %s", name, cause)


class LateDraft:
    """Loads the first of some models that can be had, into the memory that the target has `reserved`.

    With `seek_head` it then downloads a head for the target. That waits for the next start, since a head
    changes the target's plan.
    """

    def __init__(
        self,
        names: Sequence[str],
        checkpoint: Checkpoint,
        target: Model,
        runner: Runner,
        options: Options,
        seek_head: bool,
        disk: DiskTier | None = None,
    ) -> None:
        self._disk = disk
        self._names, self._checkpoint, self._target, self._options = names, checkpoint, target, options
        self._runner = weakref.ref(runner)  # a download must not keep the target in memory
        self._loading, self._stopped = threading.Lock(), False
        self._settled, self._process = threading.Event(), os.getpid()
        self._ready: Callable[[], Proposer | None] | None = None
        _LOADERS.add(self)
        with suppress(RuntimeError):
            threading.Thread(target=self._run, args=(seek_head,), name="forerun-draft", daemon=True).start()
            return
        self._settled.set()

    def wait(self) -> None:
        self._settled.wait()

    def take(self) -> Proposer | None:
        """The drafter, once. Call it between steps."""
        if not (ready := self._ready):
            return None
        self._ready = None
        return ready()

    def stop(self) -> None:
        """Waits for a load that is under way, and for no download."""
        if os.getpid() == self._process:  # a fork has the lock as it was, and not the thread
            with self._loading:
                self._stopped, self._ready = True, None

    def _run(self, seek_head: bool) -> None:
        try:
            any(self._prepare(draft) for draft in obtainable(self._names, self._checkpoint))
        finally:
            self._settled.set()
        if seek_head and not self._stopped:
            with suppress(ForerunError):
                head = download_head(self._checkpoint.name)
                _log.info("downloaded %s, which will draft from the next start", head)

    def _prepare(self, draft: Checkpoint) -> bool:
        with self._loading:
            if self._stopped or not (runner := self._runner()):
                return True
            load = partial(self._load, draft, runner)
            if not isinstance(runner.backend, CpuBackend):  # a GPU is used from one thread at a time
                self._ready = load
            elif proposer := load():
                self._ready = lambda: proposer
            return self._ready is not None

    def _load(self, draft: Checkpoint, runner: Runner) -> Proposer | None:
        try:
            small = SmallModel.of(draft, self._checkpoint, self._target, self._options.draft_weights)
            own = load_beside(runner, self._target, small.model, self._options)
            proposer = small.proposer("model", own, self._disk)
        except Exception as error:
            if threading.main_thread().is_alive():  # or Python is exiting, and starts no more threads
                dropped(draft.name, error if isinstance(error, ForerunError) else repr(error))
            return None
        proposer.vouched = True
        _log.info("drafting with %s (draft=off turns that off)", draft.name)
        return proposer


_LOADERS: "weakref.WeakSet[LateDraft]" = weakref.WeakSet()


@atexit.register
def _stop_all() -> None:
    """A thread must not be inside the kernels while the interpreter frees their memory."""
    for loader in list(_LOADERS):
        loader.stop()
