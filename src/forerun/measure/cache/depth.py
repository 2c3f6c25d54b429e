"""Decode and prefill with a deep cache. Each arm fills its cache once, and every round rolls back."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import replace
from functools import partial
from pathlib import Path

from forerun.cache.prefix import PageTable
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.measure.arm import Arm, OwnArm
from forerun.measure.bench import speed
from forerun.measure.cache import conditions
from forerun.measure.cache.planting import plant
from forerun.measure.cache.report import DepthReport, Fill
from forerun.measure.limits import Limits
from forerun.measure.mesh.trace import traced, write_trace
from forerun.measure.outputs import check_writable
from forerun.measure.passage import passage_tokens
from forerun.measure.peers import PeerSetup, is_server, require_same_weights, single_peer
from forerun.measure.resident import resident_bytes
from forerun.measure.rounds import Rounds
from forerun.measure.settings import ROUNDS, BenchSettings, LongContext
from forerun.measure.work import main_form, prefill_multiply_adds, step_bytes
from forerun.mesh.backend import Mesh
from forerun.models import open_checkpoint
from forerun.options import Options
from forerun.plan.shapes import PAGE


def bench_depth(
    model: str,
    options: Options,
    settings: BenchSettings,
    wanted: LongContext,
    progress: Callable[[str], None],
) -> DepthReport:
    [depth] = wanted.depths
    if start_peer := single_peer(settings.peers):
        require_same_weights(open_checkpoint(model), options)
    if not wanted.fill and any(map(is_server, settings.peers)):
        raise ForerunError("a server's cache cannot be made of copies; leave out --no-fill")
    if wanted.trace:
        check_writable(Path(wanted.trace), "--trace")
    progress("loading")
    llm, prompt = load_deep(model, options, settings, depth)
    runner, rounds = llm._runner, Rounds(settings.rounds or ROUNDS, progress)
    plan, limits = runner.plan, Limits(runner.backend, runner.threads)
    steps, last = settings.decode_tokens, min(settings.prefill_tokens, depth)
    own = OwnArm(llm)
    arms: dict[str, Arm] = {"own": own}
    with ExitStack() as stack:
        peer = None
        if start_peer:  # first, so that a peer that fails wastes no fill
            progress("starting the peer")
            setup = PeerSetup(str(llm._checkpoint.path), runner.threads, depth + steps + 1, options.kv, True)
            arms["peer"] = peer = stack.enter_context(closing(start_peer(setup)))
            progress("trying the peer's settings")
            peer.settle(prompt)
        progress(f"filling forerun's cache with {depth} tokens")
        fill = _fill(llm, prompt) if wanted.fill else None
        if fill is None:  # the peer's worker makes up whatever it is told to keep
            with llm._driver.paused():
                plant(llm, [table := PageTable(prompt=depth)], [prompt], stops=(depth - last, depth - 1))
                runner.cache.release(table)
        elif peer:
            progress(f"filling the peer's cache with {depth} tokens")
            fill = replace(fill, peer_seconds=peer.prefill(prompt))
        decode = prefill = None
        if settings.wants("decode"):
            work = steps * step_bytes(plan, depth + (steps + 1) / 2)
            timers = {name: partial(arm.decode, prompt, steps, depth - 1) for name, arm in arms.items()}
            decode = speed(rounds, "decode", steps, work, limits.bandwidth, timers)
        if wanted.trace and isinstance(runner.backend, Mesh):
            decoding = partial(own.decode, prompt, steps, depth - 1)
            write_trace(Path(wanted.trace), traced(llm, runner.backend, decoding))
        if settings.wants("prefill"):
            work, peak = prefill_multiply_adds(plan, last), partial(limits.peak, main_form(plan))
            timers = {name: partial(arm.prefill, prompt, depth - last) for name, arm in arms.items()}
            prefill = speed(rounds, "prefill", last, work, peak, timers)
        return DepthReport(
            conditions=conditions.of_model(model, llm, rounds.count),
            main_form=main_form(plan).value,
            depth=depth,
            peer=peer.describe() if peer else None,
            fill=fill,
            decode=decode,
            prefill=prefill,
            attention_hit_rates=own.hit_rates,
        )


def load_deep(model: str, options: Options, settings: BenchSettings, depth: int) -> tuple[LLM, list[int]]:
    """The model, undrafted, and a prompt of `depth` tokens that leaves it room to decode."""
    llm = LLM(model, **vars(replace(options, draft="off")))
    needed = depth + (settings.decode_tokens if settings.wants("decode") else 0) + 1
    if needed > llm.context:
        remedy = "lower depth or decode_tokens" + (", or raise memory" if llm._runner.short_of_memory else "")
        raise ForerunError(
            f"the benchmark needs {needed} tokens, and the context holds {llm.context}; {remedy}"
        )
    return llm, passage_tokens(llm._checkpoint.tokenizer, depth)


def _fill(llm: LLM, prompt: list[int]) -> Fill:
    """A first chunk brings the activations in. The fill uses its pages again, so they count as growth."""
    own, token_bytes = OwnArm(llm), llm._runner.plan.cache.page_bytes // PAGE
    chunk = prompt[: llm._options.prefill_chunk]
    own.prefill(chunk)
    before = resident_bytes() - llm._runner.cache.pool.size * PAGE * token_bytes
    seconds = own.prefill(prompt)
    return Fill(
        seconds=seconds,
        peer_seconds=None,
        token_bytes=len(prompt) * token_bytes,
        resident_growth_bytes=resident_bytes() - before,
    )
