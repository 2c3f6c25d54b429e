"""The benchmark of one sequence: its sections, in an order in which none disturbs another."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial

from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.load import Checkpoint
from forerun.measure.arm import Arm, OwnArm, greedy
from forerun.measure.limits import Limits
from forerun.measure.passage import passage_tokens
from forerun.measure.peers import PeerSetup, is_server, peer_python, require_same_weights, single_peer
from forerun.measure.report import PythonTime, Report, RowCost, Speed
from forerun.measure.rounds import Figure, Rounds
from forerun.measure.settings import ROUNDS, BenchSettings
from forerun.measure.startup import Launches
from forerun.measure.work import main_form, prefill_multiply_adds, step_bytes
from forerun.models import open_checkpoint, trained_context
from forerun.options import Options
from forerun.runtime.machine import cpu_name, usable_threads
from forerun.sampling.params import SamplingParams

ROW_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
DEPTH = 32  # prompt tokens before the steps that decode and the row curve time
_PYTHON_STEPS = 32


def bench(model: str, options: Options, settings: BenchSettings, progress: Callable[[str], None]) -> Report:
    start_peer = single_peer(settings.peers)
    checkpoint = open_checkpoint(model)
    if start_peer:
        require_same_weights(checkpoint, options)
    rounds, wants = Rounds(settings.rounds or ROUNDS, progress), settings.wants

    # New processes come first, so that the model is never in memory twice.
    needed = _context_needed(settings, options.context or trained_context(checkpoint))
    tokens = passage_tokens(checkpoint.tokenizer, needed)
    launches = Launches(model, options, passage_tokens(checkpoint.tokenizer, DEPTH), rounds)
    if start_peer and not is_server(settings.peers[0]):
        threads = options.threads or usable_threads()
        # The last token is never cached, and llama.cpp would round that one up to 256.
        setup = PeerSetup(str(checkpoint.path), threads, options.context or needed - 1, options.kv)
        launches.add_peer(peer_python(settings.peers[0]), setup)
    startup = launches.startup() if wants("startup") else None
    work = tokens[: settings.prefill_tokens], settings.decode_tokens
    memory = launches.memory(_file_bytes(checkpoint), *work) if wants("memory") else None
    progress("loading")
    run = _Run(LLM(model, **vars(replace(options, draft="off"))), settings, rounds)
    with ExitStack() as stack:
        peer = None
        if start_peer and wants("decode", "prefill", "rows"):
            progress("starting the peer")
            setup = PeerSetup(str(run.llm._checkpoint.path), run.runner.threads, len(run.tokens), options.kv)
            run.arms["peer"] = peer = stack.enter_context(closing(start_peer(setup)))
        return Report(
            model=model,
            weights=run.llm._weights,
            kv=options.kv,
            main_form=main_form(run.runner.plan).value,
            cpu=cpu_name(),
            isa=run.limits.isa,
            threads=run.runner.threads,
            rounds=rounds.count,
            startup=startup,
            memory=memory,
            decode=run.decode() if wants("decode") else None,
            prefill=run.prefill() if wants("prefill") else None,
            rows=run.rows() if wants("rows") else None,
            python=run.python() if wants("python") else None,
            peer=peer.describe() if peer else launches.peer,
        )


class _Run:
    """The sections that share one loaded model."""

    def __init__(self, llm: LLM, settings: BenchSettings, rounds: Rounds) -> None:
        self.llm, self.runner = llm, llm._runner
        self.limits = Limits(self.runner.backend, self.runner.threads)
        self.tokens = passage_tokens(llm._checkpoint.tokenizer, _context_needed(settings, llm.context))
        self._own = OwnArm(llm)
        self.arms: dict[str, Arm] = {"own": self._own}
        self._settings, self._rounds = settings, rounds

    def decode(self) -> Speed:
        steps, prompt = self._settings.decode_tokens, self.tokens[:DEPTH]
        work = steps * step_bytes(self.runner.plan, DEPTH + (steps + 1) / 2)
        timers = {name: partial(arm.decode, prompt, steps) for name, arm in self.arms.items()}
        return speed(self._rounds, "decode", steps, work, self.limits.bandwidth, timers)

    def prefill(self) -> Speed:
        plan, prompt = self.runner.plan, self.tokens[: self._settings.prefill_tokens]
        work, peak = prefill_multiply_adds(plan, len(prompt)), partial(self.limits.peak, main_form(plan))
        timers = {name: partial(arm.prefill, prompt) for name, arm in self.arms.items()}
        return speed(self._rounds, "prefill", len(prompt), work, peak, timers)

    def rows(self) -> list[RowCost]:
        arms = {name: partial(arm.rows, self.tokens, DEPTH, ROW_COUNTS) for name, arm in self.arms.items()}
        curves = {
            name: [Figure.of(costs) for costs in zip(*filter(None, samples), strict=True)]
            for name, samples in self._rounds.run("rows", arms).items()
        }
        own, peer = curves["own"], curves.get("peer")
        return [
            RowCost(
                rows=count,
                seconds=own[i],
                times_one_row=own[i].over(own[0]),
                peer_seconds=peer[i] if peer else None,
                peer_times_one_row=peer[i].over(peer[0]) if peer else None,
            )
            for i, count in enumerate(ROW_COUNTS)
        ]

    def python(self) -> PythonTime:
        count = min(self._settings.decode_tokens, _PYTHON_STEPS) + 1
        ways = {"greedy": greedy(count), "sampled": SamplingParams(max_tokens=count, ignore_eos=True, seed=0)}
        arms = {name: partial(self._own.python, self.tokens[:DEPTH], params) for name, params in ways.items()}
        return PythonTime(**self._rounds.figures("python", arms))


def speed(
    rounds: Rounds,
    title: str,
    tokens: int,
    work: float,
    limit: Callable[[], float],
    timers: Mapping[str, Callable[[], float]],
) -> Speed:
    """`timers` give seconds: forerun's as "own", and any peer's as "peer"."""
    found = rounds.figures(title, {**timers, "limit": limit})
    rates = {name: Figure.of(tokens / seconds for seconds in found[name].samples) for name in timers}
    own, peer = rates["own"], rates.get("peer")
    done = own.times(work / tokens)
    return Speed(
        tokens=tokens,
        tokens_per_second=own,
        work_per_second=done,
        limit_per_second=found["limit"],
        share_of_limit=done.over(found["limit"]),
        peer_tokens_per_second=peer,
        times_peer=own.over(peer) if peer else None,
    )


def _context_needed(settings: BenchSettings, context: int) -> int:
    needs = [
        (settings.prefill_tokens + 1, "lower prefill_tokens", ("prefill", "memory")),
        (DEPTH + settings.decode_tokens + 1, "lower decode_tokens", ("decode", "memory", "python")),
        (DEPTH + max(ROW_COUNTS), "leave out the rows section", ("rows",)),
    ]
    needed, remedy, _ = max((need for need in needs if settings.wants(*need[2])), default=(DEPTH, "", ()))
    if needed > context:
        raise ForerunError(f"the benchmark needs {needed} tokens, and the context holds {context}; {remedy}")
    return needed


def _file_bytes(checkpoint: Checkpoint) -> int:
    """The file's size, or that of the stored tensors where there are several files."""
    stored = sum(replace(weight, form=weight.stored).nbytes for weight in checkpoint.tensors.values())
    return max(stored, checkpoint.path.stat().st_size if checkpoint.path else 0)
