"""What a schema or tools cost in decoding: the same tokens, with their grammar and without it.

Nothing is drafted, so forced tokens gain nothing. A step is overruled if the model would have drawn another
token with no grammar. What a grammar adds shows with least noise in the time outside the backend.
"""

import itertools
from dataclasses import replace
from queue import SimpleQueue
from time import perf_counter
from typing import Any, NamedTuple

from forerun.chat import Chat
from forerun.chat.conversation import Conversation, Tool
from forerun.chat.format import Turn
from forerun.engine import Engine
from forerun.engine.job import EngineJob
from forerun.engine.request import Extras
from forerun.engine.results import Output
from forerun.engine.sequence import Event
from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import greedy, undrafted
from forerun.measure.report import Report
from forerun.measure.rounds import Figure, Finding, Progress, Rounds
from forerun.measure.settings import GrammarSettings
from forerun.options import Options
from forerun.plan.batch import Logits
from forerun.sampling.grammar import OwnLark
from forerun.sampling.params import SamplingParams
from forerun.sampling.sampler import Sampler

_TEXT, _COUNT, _FLAG = {"type": "string"}, {"type": "integer", "minimum": 0}, {"type": "boolean"}
_NEWS = (
    "The trawler Edith, 24 metres, came in at dawn with a torn net and wants berth 14 overnight. "
    "The ferry Marram, 61 metres, needs fuel and leaves berth 2 at noon."
)


def _record(**properties: Any) -> dict[str, Any]:
    required = list(properties)
    return {"type": "object", "properties": properties, "required": required, "additionalProperties": False}


_KIND = {"enum": ["trawler", "ferry", "yacht", "tug"]}
_VESSEL = _record(name=_TEXT, kind=_KIND, metres=_COUNT, berth=_COUNT, overnight=_FLAG, remarks=_TEXT)
_LOG = _record(summary=_TEXT, vessels={"type": "array", "items": _VESSEL, "minItems": 1})
_TOOLS = [
    Tool("book_berth", "Books a berth.", _record(vessel=_TEXT, berth=_COUNT, overnight=_FLAG)),
    Tool("order_fuel", "Orders fuel.", _record(vessel=_TEXT, litres=_COUNT)),
    Tool("request_repair", "Calls the yard.", _record(vessel=_TEXT, damage=_TEXT)),
    Tool("register", "Enters a vessel in the log.", _VESSEL),
]


class _Timing(NamedTuple):
    seconds: float  # for each token after the first
    outside: float  # the part of that which is spent outside the backend


class _Scripted(Sampler):
    """Draws with no grammar, notes whether that was the script's token, and goes on with the script's."""

    def __init__(self, params: SamplingParams, prompt: list[int], vocabulary: int, script: list[int]) -> None:
        super().__init__(params, prompt, vocabulary)
        self._script = iter(script)
        self.overruled = 0

    def draw(self, logits: Logits, row: int) -> int:
        token = next(self._script)
        self.overruled += super().draw(logits, row) != token
        return token


def run(model: str, options: Options, settings: GrammarSettings, progress: Progress) -> Report:
    progress("loading")
    engine, rounds = undrafted(model, options), Rounds(settings.rounds, progress)
    chat = Chat(engine).format
    if chat is None:
        raise ForerunError(f"{engine.name} has no chat template; give one with --chat-template")
    params = replace(greedy(settings.max_tokens, ignore_eos=False), temperature=settings.temperature, seed=0)

    def turn(section: str) -> Turn:
        if section == "schema":
            asked = _asking("Write the harbour's log in JSON: a summary, and then the vessels.")
            return chat.prepare(asked, replace(params, json_schema=_LOG))
        asked = replace(_asking("See to all that they need."), tools=_TOOLS)
        return chat.prepare(replace(asked, tool_choice="required" if section == "call" else "auto"), params)

    rows = [_Comparison(engine, turn(x)).run(x, rounds) for x in settings.SECTIONS if settings.wants(x)]
    report = Report(conditions=conditions.of_model(model, engine, rounds.count), comparisons=rows)
    report.heading(report.conditions)
    speeds = {"speedup": "speed with it", "first_use_speedup": "at its first use"}
    report.table("With the grammar, against none", rows, "work tokens overruled tokens_per_second", **speeds)
    outside = {
        "free_seconds": "no grammar",
        "held_seconds": "with it",
        "first_use_seconds": "at its first use",
    }
    report.table("Time outside the backend, for each token", rows, "work", **outside)
    report.table("Before the first token", rows, "work", compile_seconds="trying and compiling")
    return report


def _asking(task: str) -> Conversation:
    return Conversation(messages=[{"role": "user", "content": f"{_NEWS} {task}"}], thinking=False)


class _Comparison:
    def __init__(self, engine: Engine, turn: Turn) -> None:
        self._engine, self._turn = engine, turn
        self._extras = Extras(keep_special=turn.keep_special, thinking=turn.thinking)
        self._script = _finish(engine.prepare(turn.tokens, turn.params, self._extras)).token_ids
        self._variants = itertools.count(1)
        self._compiling: list[float] = []
        self._overruled = 0

    def run(self, title: str, rounds: Rounds) -> Finding:
        if len(self._script) < 2:
            raise ForerunError(f"the answer for {title} ended at its first token; leave it out with --only")
        arms = {"free": self._free, "held": lambda: self._held(False), "new": lambda: self._held(True)}
        found = rounds.run(title, arms).values()
        free, held, new = (Figure.of(x.seconds for x in timings) for timings in found)
        outside = [Figure.of(x.outside for x in timings) for timings in found]
        return Finding(
            work=title,
            tokens=len(self._script),
            overruled=self._overruled,
            tokens_per_second=held.into(1),
            speedup=free.over(held),
            first_use_speedup=free.over(new),
            free_seconds=outside[0],
            held_seconds=outside[1],
            first_use_seconds=outside[2],
            compile_seconds=Figure.of(self._compiling[1:]),
        )

    def _free(self) -> _Timing:
        engine, turn = self._engine, self._turn
        params = replace(turn.params, json_schema=None, grammar=None, max_tokens=len(self._script))
        job = engine.prepare(turn.tokens, params, replace(self._extras, thinking=None))
        sampler = job.choices[0].sampler = _Scripted(job.params, turn.tokens, engine.vocabulary, self._script)
        timing = self._time(job)
        self._overruled = sampler.overruled
        return timing

    def _held(self, new: bool) -> _Timing:
        """A grammar that is spelt anew is compiled again, and its lexer has learnt nothing yet."""
        params = self._turn.params
        if new and params.schema is not None:
            params = replace(params, json_schema={**params.schema, "title": str(next(self._variants))})
        elif new:
            params = replace(params, grammar=OwnLark(f"{params.grammar}\n// {next(self._variants)}"))
        started = perf_counter()
        job = self._engine.prepare(self._turn.tokens, params, self._extras)
        self._compiling += [perf_counter() - started] * new
        return self._time(job)

    def _time(self, job: EngineJob) -> _Timing:
        output, steps = _finish(job), len(self._script) - 1
        if output.token_ids != self._script:
            raise ForerunError("a repeated request gave another text, which is a fault in forerun")
        seconds = output.stats.decode_seconds
        return _Timing(seconds / steps, (seconds - output.stats.target_seconds) / steps)


def _finish(job: EngineJob) -> Output:
    events: SimpleQueue[Event] = SimpleQueue()
    job.start(lambda choice, event: events.put(event))
    if isinstance(event := events.get(), Exception):
        raise event
    assert isinstance(event, Output)
    return event
