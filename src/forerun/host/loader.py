"""Gives each model its share of the server's memory, and loads it.

A share depends on the model, its options and the whole budget, and never on what else is loaded. So a
model has the same context each time, and a seed the same answer.
"""

import logging
import sys
import threading
from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from time import perf_counter
from typing import NamedTuple

import psutil

from forerun.chat import Chat
from forerun.engine import Encoder, Engine, open_engine
from forerun.engine.encoder import encoder_bytes
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry
from forerun.host.loaded import OpenModel, engine_key
from forerun.load import Checkpoint, choose_forms
from forerun.models import open_checkpoint, record_encoder, record_vision, trained_context
from forerun.models.lora import with_lora
from forerun.options import Options, format_size, parse_size
from forerun.runtime.costs import GPU_PRICES
from forerun.runtime.loading import least_budget, memory_budget
from forerun.runtime.runner import Model
from forerun.runtime.tower import tower_bytes
from forerun.speculate.setup import DraftSetup

# Bytes that an engine's own budget leaves out. docs/server.md says what they hold.
PROCESS_BYTES = 200_000_000
_TOKEN_BYTES = 900  # for each token of a vocabulary: the tokenizer, and the tables that grammars read
_DRAFTER_BYTES = 35_000_000
_DISK_CACHE_BYTES = 70_000_000  # entries that wait to be written, and those that are read ahead

_LEAST_CONTEXT = 4096  # tokens that sharing never takes from a model
_CACHE_SHARE = 0.25  # of what a model's weights leave of the budget
_CONTEXTS = 2  # whole ones that a cache is worth giving, unless `parallel` asks for more
_STATES = 16  # recurrent states that go with them
_SWITCH_INTERVAL = 0.0002  # seconds

_log = logging.getLogger("forerun")


class _Needs(NamedTuple):
    """The budget that an engine needs for each use, and the bytes that it holds outside any."""

    least: int  # to run at all, with the context that was asked for
    usual: int  # for a context that most requests fit in
    ample: int
    outside: int


class BudgetLoader:
    """With `alone`, the one model has the whole budget."""

    def __init__(self, options: Options, parallel: int | None = None, alone: bool = False) -> None:
        self._options, self._parallel, self._alone = options, parallel, alone
        self._on_host = options.device != "cuda"  # or the budget is the card's
        self._whole = 0 if alone else memory_budget(options)
        self._process = PROCESS_BYTES if self._on_host else 0
        self.room = sys.maxsize if alone else self._whole - self._process
        # The one that was measured last. Reading a tokenizer holds the GIL, so a load does not do that again.
        self._measured: dict[Hashable, Checkpoint] = {}
        # Kept out of an engine's budget, or it would become context that the first picture takes away.
        self._for_towers: dict[Hashable, int] = {}

    def measure(self, entry: ModelEntry) -> int:
        if self._alone:
            return 0
        stated = parse_size(entry.settings.get("memory") or self._whole)
        with _giving_way():
            self._measured.clear()
            checkpoint = _checkpoint_of(entry)
            options = self._options_of(entry, checkpoint)
            budget = min(stated, self.room) - self._outside_of(checkpoint, options)
            needs = self._needs(checkpoint, options, max(budget, 1))
        least, room = needs.least + needs.outside, self.room
        if least > room:
            raise ForerunError(
                f"{entry.name} needs {format_size(least + self._process)} of memory with the server's own, "
                f"and the budget is {format_size(self._whole)}; raise --memory, or take a smaller "
                + ("context or model" if options.context else "model")
            )
        self._measured[engine_key(entry)] = checkpoint
        if stated < self._whole:
            return min(max(stated, least), room)
        share = needs.least + int((room - least) * _CACHE_SHARE)
        for_text = min(min(max(share, needs.usual), needs.ample) + needs.outside, room)
        for_tower = min(_for_pictures(checkpoint, options), room - for_text)
        self._for_towers[engine_key(entry)] = for_tower
        return for_text + for_tower

    def load(self, entry: ModelEntry, size: int) -> OpenModel:
        started = perf_counter()
        for note in entry.notes:
            _log.warning("%s", note)
        with _giving_way():
            checkpoint = self._measured.pop(engine_key(entry), None)
            self._measured.clear()
            checkpoint = checkpoint or _checkpoint_of(entry)
            options = self._options_of(entry, checkpoint)
            for_tower = self._for_towers.get(engine_key(entry), 0)
            outside = self._outside_of(checkpoint, options) + for_tower
            memory = self._all_for(entry.name, checkpoint, options) if self._alone else size - outside
            model = open_engine(checkpoint, replace(options, memory=memory))
            opened = _opened(model, size or _resident())
        if isinstance(model, Engine):
            model.grant_tower(for_tower)
            if self._parallel:
                model.limit_running(self._parallel)
            if opened.format is None and not entry.notes:
                _log.warning(
                    "%s has no chat template, so only plain text is continued; give --chat-template",
                    entry.name,
                )
        if self._alone:
            return opened
        seconds = perf_counter() - started
        _log.info(
            "loaded %s in %.1f s, with %s and a context of %d",
            entry.name,
            seconds,
            format_size(size),
            model.context,
        )
        return opened

    def close(self, opened: OpenModel) -> None:
        with _giving_way():
            opened.model.close()

    def _options_of(self, entry: ModelEntry, checkpoint: Checkpoint) -> Options:
        """One `context` may be stated for many models, so each takes as much of it as it reaches."""
        options = replace(self._options, **entry.settings)
        if self._alone or not options.context:
            return options
        generates = checkpoint.task == "generate"
        reach = trained_context(checkpoint) if generates else record_encoder(checkpoint).body.reach
        return replace(options, context=min(options.context, reach))

    def _outside_of(self, checkpoint: Checkpoint, options: Options) -> int:
        """The bytes that an engine holds outside its own budget."""
        outside = checkpoint.tokenizer.size * _TOKEN_BYTES
        if checkpoint.task == "generate":
            outside += 0 if options.draft in ("off", ["off"]) else _DRAFTER_BYTES
            outside += _DISK_CACHE_BYTES if parse_size(options.disk_cache or 0) else 0
        return outside if self._on_host else 0

    def _all_for(self, name: str, checkpoint: Checkpoint, options: Options) -> int | str | None:
        """The engine's budget when it is alone: what the process leaves, unless that is too little."""
        # An unstated budget has slack of its own, and two ranks must agree on theirs.
        if options.memory is None or not self._on_host or options.devices == "torchrun":
            return options.memory
        whole = parse_size(options.memory)
        needs = self._needs(checkpoint, options, whole)
        left = whole - self._process - needs.outside
        if left >= needs.usual:
            return left
        given = min(needs.usual, whole) if left > 0 else whole  # such a budget was meant for the model alone
        if needs.least <= whole:
            _log.warning(
                "a budget of %s is too small to hold the server as well as %s, which together may take %s",
                format_size(whole),
                name,
                format_size(given + self._process + needs.outside),
            )
        return given if given < whole else options.memory

    def _needs(self, checkpoint: Checkpoint, options: Options, budget: int) -> _Needs:
        """Reads no weights. `budget` decides which drafts there is room for."""
        outside = self._outside_of(checkpoint, options)
        if checkpoint.task != "generate":
            usual = min(trained_context(checkpoint), _LEAST_CONTEXT)
            least, most, whole = (
                encoder_bytes(checkpoint, replace(options, context=options.context or x))
                for x in (1, usual, None)
            )
            return _Needs(least, min(most, whole), whole, outside)
        checkpoint = with_lora(*choose_forms(checkpoint, options.weights), options.lora)[0]
        checkpoint = replace(checkpoint, context=options.context)
        target = Model.of(checkpoint)
        models = [target]
        if least_budget(models, options, options.context or 1) <= budget:
            with _unlogged():  # the engine will say it all again
                models = DraftSetup(checkpoint, target, replace(options, memory=budget)).models
        context = options.context or target.context
        return _Needs(
            least_budget(models, options, options.context or 1),
            least_budget(models, options, options.context or min(context, _LEAST_CONTEXT)),
            least_budget(models, options, context * max(self._parallel or 0, _CONTEXTS), _STATES),
            outside,
        )


class ReadyLoader:
    """For one model that is loaded already, and that its owner will close."""

    room = sys.maxsize

    def __init__(self, model: Engine | Encoder) -> None:
        self._model = model

    def measure(self, entry: ModelEntry) -> int:
        return 0

    def load(self, entry: ModelEntry, size: int) -> OpenModel:
        model = Engine(entry.source, self._model.options) if entry.as_generator else self._model
        return _opened(model, _resident())

    def close(self, opened: OpenModel) -> None:
        if opened.model is not self._model:
            opened.model.close()


def _checkpoint_of(entry: ModelEntry) -> Checkpoint:
    checkpoint = open_checkpoint(entry.source)
    if entry.as_generator:
        return replace(checkpoint, pipeline=None)
    # An encoder's errors reach clients, who know no path. A generator finds its heads by that name.
    return checkpoint if checkpoint.task == "generate" else replace(checkpoint, name=entry.name)


def _for_pictures(checkpoint: Checkpoint, options: Options) -> int:
    """What an engine will need at the first picture, which is when a fault is told."""
    try:
        vision = record_vision(checkpoint, options.weights, options.mmproj, cached_only=True)
        return tower_bytes(vision, Model.of(checkpoint), options)
    except ForerunError:
        return 0


def _opened(model: Engine | Encoder, size: int) -> OpenModel:
    if not isinstance(model, Engine):
        return OpenModel(model, None, size, on_gpu=False)
    with model.paused() as core:
        on_gpu = core.runner.costs.prices is GPU_PRICES
    return OpenModel(model, Chat(model).format, size, on_gpu)


def _resident() -> int:
    return int(psutil.Process().memory_info().rss)


@contextmanager
def _giving_way() -> Iterator[None]:
    """Loading is mostly Python, and a running model would wait 5 ms each time that it needs the GIL."""
    usual = sys.getswitchinterval()
    sys.setswitchinterval(_SWITCH_INTERVAL)
    try:
        yield
    finally:
        sys.setswitchinterval(usual)


@contextmanager
def _unlogged() -> Iterator[None]:
    thread = threading.get_ident()

    def of_others(record: logging.LogRecord) -> bool:
        return record.thread != thread

    _log.addFilter(of_others)
    try:
        yield
    finally:
        _log.removeFilter(of_others)
