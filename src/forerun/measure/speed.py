"""The benchmark of one sequence: its sections, in an order in which none disturbs another.

All but start-up and memory are undrafted, and the prompts are the passage that ships with forerun.

- decode: greedy tokens as a stream. The matrices and cache that they read are set against the best of 12 read
  loops over a buffer far larger than the CPU's caches.
- prefill: from the request to the first token. The matmuls' multiply-adds are set against the same
  instructions on registers; attention, and rows that are never computed, are no work.
- rows: one step of 1 to 32 rows, all with logits. A server gives no such curve.
- python: the part of a decoding step that is outside the backend.
"""

from collections.abc import Callable, Mapping
from functools import partial

from forerun.engine import Engine
from forerun.load import Checkpoint
from forerun.measure import conditions
from forerun.measure.arm import Arm, OwnArm, greedy, require_context, undrafted
from forerun.measure.internals import runner_of
from forerun.measure.limits import MachineLimits
from forerun.measure.passage import passage_tokens
from forerun.measure.peers import Peer, Peers
from forerun.measure.peers.package import PeerSetup
from forerun.measure.report import Cells, Report, show
from forerun.measure.rounds import Figure, Finding, Progress, Rounds, ratio
from forerun.measure.settings import SpeedSettings
from forerun.measure.startup import Launches, show_launches
from forerun.measure.work import main_form, prefill_multiply_adds, step_bytes
from forerun.models import open_checkpoint, trained_context
from forerun.options import Options
from forerun.runtime.machine import usable_threads
from forerun.sampling.params import SamplingParams

ROW_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
DEPTH = 32  # prompt tokens before the steps that decode and the row curve time
_PYTHON_STEPS = 32
_OWN = "forerun"


def run(model: str, options: Options, settings: SpeedSettings, progress: Progress) -> Report:
    peers, checkpoint = Peers(settings.peer, model, options), open_checkpoint(model)
    rounds, wants, steps = Rounds(settings.rounds, progress), settings.wants, settings.decode_tokens

    # New processes come first, so that the model is never in memory twice.
    needed = _context_needed(settings, options.context or trained_context(checkpoint))
    tokens = passage_tokens(checkpoint.tokenizer, needed)
    launches = Launches(model, options, passage_tokens(checkpoint.tokenizer, DEPTH), rounds)
    # The last token is never cached, and llama.cpp would round that one up to 256.
    threads, context = options.threads or usable_threads(), options.context or needed - 1
    for arm, place in peers.places.items():
        if isinstance(place, str):
            launches.add_peer(arm, place, PeerSetup(str(checkpoint.path), threads, context, options.kv))
    prompt = tokens[: settings.prefill_tokens]
    startup = launches.startup() if wants("startup") else None
    memory = launches.memory(_file_bytes(checkpoint), prompt, steps) if wants("memory") else None

    progress("loading")
    engine = undrafted(model, options)
    _context_needed(settings, engine.context)
    if not wants("decode", "prefill", "rows"):
        peers.places.clear()  # there is nothing for them to run
    with peers.started(engine, needed) as running:
        race, ran = SpeedRace(engine, running, rounds), conditions.of_model(model, engine, rounds.count)
        report = Report(
            **vars(ran),
            main_form=race.form.value,
            startup=startup,
            memory=memory,
            decode=race.decode(tokens[:DEPTH], steps) if wants("decode") else None,
            prefill=race.prefill(prompt) if wants("prefill") else None,
            rows=race.rows(tokens) if wants("rows") else None,
            python=race.python(tokens[:DEPTH], min(steps, _PYTHON_STEPS)) if wants("python") else None,
        )
        report.heading(ran, *add_peers(report, launches.peers | {x: running[x].describe() for x in running}))
    show_launches(report)
    show_speeds(report, f"Decode of {steps} tokens", f"Prefill of {len(prompt)} tokens")
    if report.rows:
        report.section("One step, with logits for every row", _curve(report.rows))
    if report.python:
        times = [(way, show(x, "seconds")) for way, x in vars(report.python).items()]
        report.section("Python's time a step, greedy and with the model's default sampling", times)
    return report


class SpeedRace:
    """One loaded model, its peers and the machine's limits, which take turns in each section."""

    def __init__(self, engine: Engine, peers: Mapping[str, Peer], rounds: Rounds) -> None:
        runner = runner_of(engine)
        self.own, self.form = OwnArm(engine), main_form(runner.plan)
        self._plan, self._limits = runner.plan, MachineLimits(runner.backend, engine.threads)
        self._arms: dict[str, Arm] = {_OWN: self.own, **peers}
        self._rounds = rounds

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> Finding:
        """Its work is bytes read."""
        work = steps * step_bytes(self._plan, len(prompt) + (steps + 1) / 2)
        limit = self._limits.bandwidth
        return self._speed("decode", steps, work, limit, lambda arm: arm.decode(prompt, steps, kept))

    def prefill(self, prompt: list[int], kept: int = 0) -> Finding:
        """Its work is multiply-adds."""
        tokens, peak = len(prompt) - kept, partial(self._limits.peak, self.form)
        work = prefill_multiply_adds(self._plan, tokens)
        return self._speed("prefill", tokens, work, peak, lambda arm: arm.prefill(prompt, kept))

    def rows(self, tokens: list[int]) -> list[Finding]:
        """A row's `peer_` figures are those of the first peer that gives a curve."""
        arms = {name: partial(arm.rows, tokens, DEPTH, ROW_COUNTS) for name, arm in self._arms.items()}
        curves = {
            name: [Figure.of(costs) for costs in zip(*filter(None, samples), strict=True)]
            for name, samples in self._rounds.run("rows", arms).items()
        }
        timed, found = {name: curve for name, curve in curves.items() if curve}, []
        for i, count in enumerate(ROW_COUNTS):
            costs = {name: Finding(seconds=x[i], times_one_row=x[i].over(x[0])) for name, x in timed.items()}
            own = costs.pop(_OWN).plus(rows=count, peers=costs)
            first = next(iter(costs.values()), Finding(seconds=None, times_one_row=None))
            found.append(own.plus(peer_seconds=first.seconds, peer_times_one_row=first.times_one_row))
        return found

    def python(self, prompt: list[int], steps: int) -> Finding:
        sampled = SamplingParams(max_tokens=steps + 1, ignore_eos=True, seed=0)
        ways = {"greedy": greedy(steps + 1), "sampled": sampled}
        arms = {name: partial(self.own.python, prompt, params) for name, params in ways.items()}
        return Finding(**self._rounds.figures("python", arms))

    def _speed(
        self, title: str, tokens: int, work: float, limit: Callable[[], float], timer: Callable[[Arm], float]
    ) -> Finding:
        """The figures of a peer outside `peers` are those of the fastest."""
        timers = {name: partial(timer, arm) for name, arm in self._arms.items()}
        found = self._rounds.figures(title, {**timers, "limit": limit})
        rates = {name: found[name].into(tokens) for name in timers}
        own, done = rates.pop(_OWN), found[_OWN].into(work)
        fastest = max(rates.values(), key=lambda figure: figure.median, default=None)
        return Finding(
            tokens=tokens,
            tokens_per_second=own,
            work_per_second=done,
            limit_per_second=found["limit"],
            share_of_limit=done.over(found["limit"]),
            peer_tokens_per_second=fastest,
            times_peer=ratio(own, fastest),
            peers={name: Finding(tokens_per_second=x, times_peer=own.over(x)) for name, x in rates.items()},
        )


def add_peers(report: Report, peers: dict[str, dict[str, str]]) -> list[Cells]:
    """Adds their descriptions, apart as `peers` and joined as `peer`, and gives a heading's rows."""
    joined = {key: "; ".join(peer[key] for peer in peers.values()) for key in ("name", "settings")}
    report.peer, report.peers = joined if peers else None, peers
    return [(arm, f"{peer['name']}; settings: {peer['settings']}") for arm, peer in peers.items()]


def show_speeds(report: Report, decode: str, prefill: str, *of_decode: Cells) -> None:
    peak = "float peak" if report.main_form in ("f32", "f16", "bf16") else "int8 peak"
    sections = (decode, report.decode, "read bandwidth", of_decode), (prefill, report.prefill, peak, ())
    for title, speed, limit, more in (section for section in sections if section[1]):
        rows: list[Cells] = [("forerun, tokens/s", show(speed.tokens_per_second, "tokens_per_second"))]
        for arm, peer in speed.peers.items():
            rows.append((f"{arm}, tokens/s", show(peer.tokens_per_second, "tokens_per_second")))
            rows.append((f"forerun / {arm}", show(peer.times_peer, "times")))
        rows.append(("forerun's work", show(speed.work_per_second, limit)))
        rows.append((limit, show(speed.limit_per_second, limit)))
        report.section(title, [*rows, ("share of it", show(speed.share_of_limit, "share")), *more])


def _curve(costs: list[Finding]) -> list[Cells]:
    rows: list[Cells] = [["rows", *(x for arm in (_OWN, *costs[0].peers) for x in (arm, "to one row"))]]
    for cost in costs:
        arms = (cost, *cost.peers.values())
        cells = (show(vars(x)[key], key) for x in arms for key in ("seconds", "times_one_row"))
        rows.append([str(cost.rows), *cells])
    return rows


def _context_needed(settings: SpeedSettings, context: int) -> int:
    needs = [
        (settings.prefill_tokens + 1, "lower prefill_tokens", ("prefill", "memory")),
        (DEPTH + settings.decode_tokens + 1, "lower decode_tokens", ("decode", "memory", "python")),
        (DEPTH + max(ROW_COUNTS), "leave out the rows section", ("rows",)),
    ]
    needed, remedy, _ = max((need for need in needs if settings.wants(*need[2])), default=(DEPTH, "", ()))
    require_context(needed, context, remedy)
    return needed


def _file_bytes(checkpoint: Checkpoint) -> int:
    """The file's size, or that of the stored tensors where there are several files."""
    stored = sum(weight.stored_bytes for weight in checkpoint.tensors.values())
    return max(stored, checkpoint.path.stat().st_size if checkpoint.path else 0)
