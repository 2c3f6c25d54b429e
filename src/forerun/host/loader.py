"""Gives each model its share of the server's memory, and loads it.

A share depends on the model, its options and the whole budget, and never on what else is loaded. So a
model has the same context each time, and a seed the same answer.
"""

import logging
import sys
import threading
from collections.abc import Hashable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from time import perf_counter
from typing import Any, NamedTuple

import psutil

from forerun.backends.cuda import choice
from forerun.chat import Chat
from forerun.engine import Encoder, Engine, open_engine
from forerun.engine.encoder import encoder_bytes
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry
from forerun.host.loaded import OpenModel, engine_key
from forerun.host.rooms import Rooms
from forerun.load import Checkpoint, choose_forms
from forerun.models import open_checkpoint, record_encoder, record_vision, trained_context
from forerun.models.lora import with_lora
from forerun.options import Budgets, Options, format_size, parse_size
from forerun.plan.split import Side
from forerun.runtime.budget import Demand, cache_limits, measured_budgets, memory_budget
from forerun.runtime.gpus import has_gpu
from forerun.runtime.runner import Model
from forerun.runtime.sharing import card_need, placed
from forerun.runtime.split import split_share
from forerun.runtime.tower import tower_bytes
from forerun.speculate.setup import DraftSetup

# Bytes that an engine's own budget leaves out.
PROCESS_BYTES = 200_000_000  # Python, its libraries, requests and replies, and the grammars' helpers
_TOKEN_BYTES = 900  # for each token of a vocabulary: the tokenizer, and the tables that grammars read
_DRAFTER_BYTES = 35_000_000  # their memory of earlier text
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


class _Grant(NamedTuple):
    """What `measure` has settled for a model."""

    tower: int = 0  # bytes kept out of its budget, or they would be context that the first picture takes away
    changes: Mapping[str, Any] = {}  # to its options, where a GPU is in question
    held: Budgets | None = None  # the most that it takes of each memory, if it uses a GPU


class BudgetLoader:
    """With `alone`, the one model has the whole budget."""

    def __init__(self, options: Options, parallel: int | None = None, alone: bool = False) -> None:
        self._options, self._parallel, self._alone = options, parallel, alone
        self._on_host = options.device != "cuda" or options.gpu_layers == 0  # or the budget is the card's
        self._whole = 0 if alone else memory_budget(options, Side(not self._on_host))
        self._process = PROCESS_BYTES if self._on_host else 0
        self.room = sys.maxsize if alone else self._whole - self._process
        # The one that was measured last. Reading a tokenizer holds the GIL, so a load does not do that again.
        self._measured: dict[Hashable, Checkpoint] = {}
        self._grants: dict[Hashable, _Grant] = {}

    @cached_property
    def _rooms(self) -> Rooms:
        """Measured before any model is on the card, since a loaded one has yet to take most of its cache."""
        options = self._options
        host = max((self._whole if self._on_host else memory_budget(options, Side.HOST)) - self._process, 1)
        card = 0 if choice.obstacle() else measured_budgets(options).card
        both = host + card if options.memory is None else parse_size(options.memory) - self._process
        return Rooms(max(self.room, 1), host, card, both)

    def measure(self, entry: ModelEntry) -> int:
        if self._alone:
            return 0
        stated, grant = parse_size(entry.settings.get("memory") or self._whole), _Grant()
        with _giving_way():
            self._measured.clear()
            checkpoint = _checkpoint_of(entry)
            options = self._options_of(entry, checkpoint)
            if options.device == "cuda" or (options.device == "auto" and has_gpu()):
                if options.gpu_layers != 0 and (found := self._measure_on_gpu(entry, checkpoint, options)):
                    self._measured[engine_key(entry)] = checkpoint
                    size, self._grants[engine_key(entry)] = found
                    return size
                options, grant = replace(options, device="cpu"), _Grant(changes={"device": "cpu"})
            budget = min(stated, self.room) - self._outside_of(checkpoint, options)
            needs = self._needs(checkpoint, options, max(budget, 1))
        least, room = needs.least + needs.outside, self.room
        if least > room:
            raise ForerunError(
                f"{entry.name} needs {format_size(least + self._process)} of memory with the server's own, "
                f"and the budget is {format_size(self._whole)}; raise --memory, or take a smaller "
                + ("context or model" if options.context else "model")
            )
        self._measured[engine_key(entry)], self._grants[engine_key(entry)] = checkpoint, grant
        if stated < self._whole:
            return min(max(stated, least), room)
        for_text = _share(needs, room)
        for_tower = min(_for_pictures(checkpoint, options), room - for_text)
        self._grants[engine_key(entry)] = grant._replace(tower=for_tower)
        return for_text + for_tower

    def _measure_on_gpu(
        self, entry: ModelEntry, checkpoint: Checkpoint, options: Options
    ) -> tuple[int, _Grant] | None:
        """None if it runs on the CPU. It is placed as if alone, and given enough to be placed so again."""
        rooms, outside = self._rooms, self._outside_of(checkpoint, options)
        memory = parse_size(entry.settings.get("memory") or max(rooms.both - outside, 1))
        options = replace(options, memory=memory, _budgets=Budgets(rooms.host - outside, rooms.card))
        if checkpoint.task != "generate":
            if options.device == "auto" and not rooms.card:
                return None
            host, card = (self._needs(checkpoint, replace(options, device=x), 0) for x in ("cpu", "cuda"))
            # The host's room is for the case that `auto` finds fault with the card.
            held = [Budgets(a * (options.device == "auto"), b) for a, b in zip(host, card, strict=True)][:3]
            tower = Budgets(0, 0)
        else:
            checkpoint, target = _generator(checkpoint, options)
            # Beside other models the trial could lack memory. The load makes it again, once they have gone.
            empty = options.device == "auto" and 0 < rooms.card <= choice.free_bytes()
            if (where := placed(target, options, tried=empty)).device != "cuda":
                return None
            cache_limits([target], where)
            with _unlogged():  # the engine will say it all again
                demand = Demand(DraftSetup(checkpoint, target, where).models, where)
            floor = card_need([target], where) if options.device == "auto" else 0
            held = [
                Budgets(demand.least(*x, Side.HOST), max(demand.least(*x, Side.CARD), floor))
                for x in self._uses(target, options)
            ]
            split = split_share(target.plan, where) is not None
            for_tower = _for_pictures(checkpoint, replace(where, device="cpu" if split else "cuda"))
            tower = Budgets(for_tower, 0) if split else Budgets(0, for_tower)
        least, usual, ample = (rooms.size(x.host + outside, x.card) for x in held)
        size = _share(_Needs(least, usual, ample, 0), rooms.room)
        if entry.settings.get("memory"):
            size = min(max(least, rooms.size(0, memory)), rooms.room)
        given = rooms.budgets(size)
        given = given._replace(host=given.host - outside)
        changes = {"_budgets": given, "memory": min(memory, rooms.together(size) - outside)}
        if size + rooms.size(*tower) > rooms.room:
            tower = Budgets(0, 0)
        taken = Budgets(*(min(a, b) + c for a, b, c in zip(given, held[-1], tower, strict=True)))
        return size + rooms.size(*tower), _Grant(
            sum(tower), changes, taken._replace(host=taken.host + outside)
        )

    def load(self, entry: ModelEntry, size: int) -> OpenModel:
        started = perf_counter()
        for note in entry.notes:
            _log.warning("%s", note)
        with _giving_way():
            checkpoint = self._measured.pop(engine_key(entry), None)
            self._measured.clear()
            checkpoint = checkpoint or _checkpoint_of(entry)
            options = self._options_of(entry, checkpoint)
            grant = self._grants.get(engine_key(entry), _Grant())
            outside = self._outside_of(checkpoint, options) + grant.tower
            memory = self._all_for(entry.name, checkpoint, options) if self._alone else size - outside
            model = open_engine(checkpoint, replace(options, **{"memory": memory, **grant.changes}))
            opened = _opened(model, size or _resident(), grant.held)
        if isinstance(model, Engine):
            model.grant_tower(grant.tower)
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
            format_size(opened.held or size),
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
        checkpoint, target = _generator(checkpoint, options)
        demand = Demand([target], options)
        if demand.least(options.context or 1) <= budget:
            with _unlogged():  # the engine will say it all again
                models = DraftSetup(checkpoint, target, replace(options, memory=budget)).models
            demand = Demand(models, options)
        least, most, whole = (demand.least(*use) for use in self._uses(target, options))
        return _Needs(least, most, whole, outside)

    def _uses(self, target: Model, options: Options) -> list[tuple[int, int]]:
        """The tokens and the recurrent states of the least, the usual and an ample cache."""
        context = options.context or target.context
        return [
            (options.context or 1, 1),
            (options.context or min(context, _LEAST_CONTEXT), 1),
            (context * max(self._parallel or 0, _CONTEXTS), _STATES),
        ]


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


def _share(needs: _Needs, room: int) -> int:
    share = needs.least + int((room - needs.least - needs.outside) * _CACHE_SHARE)
    return min(min(max(share, needs.usual), needs.ample) + needs.outside, room)


def _generator(checkpoint: Checkpoint, options: Options) -> tuple[Checkpoint, Model]:
    """As the engine will open it."""
    checkpoint = with_lora(*choose_forms(checkpoint, options.weights), options.lora)[0]
    checkpoint = replace(checkpoint, context=options.context)
    return checkpoint, Model.of(checkpoint)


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


def _opened(model: Engine | Encoder, size: int, held: Budgets | None = None) -> OpenModel:
    if not isinstance(model, Engine):
        return OpenModel(model, None, size, 0, sum(held or ()))
    with model.paused() as core:
        on_gpu = core.runner.on_gpu
    held = (held or Budgets(size, on_gpu)) if on_gpu else Budgets(size, 0)
    return OpenModel(model, Chat(model).format, size, held.card, sum(held))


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
