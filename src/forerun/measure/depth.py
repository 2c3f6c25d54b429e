"""Decode and prefill with a deep cache. Each arm fills its cache once, and every round rolls back.

Each arm fills its cache once with the repeated passage, and the rounds roll it back, so a run costs little
more than its fills. Without a fill, the cache is copies of one block, over which attention takes as long. A
server needs one slot and no other prompt cache; the run stops if it computes another count of tokens than it
was asked to.
"""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import OwnArm, require_context, undrafted
from forerun.measure.internals import cache_bytes, planted, token_bytes
from forerun.measure.mesh.trace import trace_engine
from forerun.measure.outputs import check_writable
from forerun.measure.passage import passage_tokens
from forerun.measure.peers import Peer, Peers
from forerun.measure.report import Cells, Report, hit_rates
from forerun.measure.resident import resident_bytes
from forerun.measure.rounds import Finding, Progress, Rounds
from forerun.measure.settings import DeepSettings, DepthSettings
from forerun.measure.speed import SpeedRace, add_peers, show_speeds
from forerun.options import Options, format_size


def run(model: str, options: Options, settings: DepthSettings, progress: Progress) -> Report:
    depth, peers = settings.tokens(options), Peers(settings.peer, model, options)
    if not settings.fill and not all(isinstance(place, str) for place in peers.places.values()):
        raise ForerunError("a server's cache cannot be made of copies; leave out --no-fill")
    if settings.trace:
        check_writable(Path(settings.trace), "--trace")
    progress("loading")
    engine, prompt = load_deep(model, options, settings, depth)
    rounds = Rounds(settings.rounds, progress)
    steps, last = settings.decode_tokens, min(settings.prefill_tokens, depth)
    with peers.started(engine, depth + steps + 1, deep=True) as running:  # a peer that fails wastes no fill
        for arm, peer in running.items():
            progress(f"trying the settings of {arm}")
            peer.settle(prompt)
        race, ran = SpeedRace(engine, running, rounds), conditions.of_model(model, engine, rounds.count)
        report = Report(conditions=ran, main_form=race.form.value, depth=depth, fill=None)
        progress(f"filling forerun's cache with {depth} tokens")
        if settings.fill:
            report.fill = _fill(engine, running, prompt, progress)
        else:  # a peer's worker makes up whatever it is told to keep
            with planted(engine, [prompt], depth, stops=(depth - last, depth - 1)):
                pass  # their pages stay in the cache, as any prompt's do
        report.decode = race.decode(prompt, steps, depth - 1) if settings.wants("decode") else None
        if settings.trace:
            trace_engine(Path(settings.trace), engine, partial(race.own.decode, prompt, steps, depth - 1))
        report.prefill = race.prefill(prompt, depth - last) if settings.wants("prefill") else None
        report.attention_hit_rates = rates = race.own.hit_rates  # by layer; empty where attention is exact
        described = add_peers(report, {arm: peer.describe() for arm, peer in running.items()})
    copies = [] if report.fill else [("contents", "synthetic: copies of one block")]
    report.heading(ran, *described, *copies)
    if report.fill:
        report.section(f"Prefill of all {depth} tokens, in a single run", _fill_rows(report.fill, depth))
    hits = [("attention hits", hit_rates(rates))] if rates else []
    decode = f"Decode of {steps} tokens at a depth of {depth}"
    show_speeds(report, decode, f"Prefill of the last {last} tokens before {depth}", *hits)
    return report


def load_deep(model: str, options: Options, settings: DeepSettings, depth: int) -> tuple[Engine, list[int]]:
    """The model, undrafted, and a prompt of `depth` tokens that leaves it room to decode."""
    engine = undrafted(model, options)
    needed = depth + (settings.decode_tokens if settings.wants("decode") else 0) + 1
    remedy = "lower depth or decode_tokens" + (", or raise memory" if engine.short_of_memory else "")
    require_context(needed, engine.context, remedy)
    return engine, passage_tokens(engine.tokenizer, depth)


def _fill(engine: Engine, peers: Mapping[str, Peer], prompt: list[int], progress: Progress) -> Finding:
    """The whole prompt from an empty cache, taken once. `peer_seconds` are the fastest peer's."""
    # A first chunk brings the activations in. The fill uses its pages again, so they count as growth.
    own = OwnArm(engine)
    own.prefill(prompt[: engine.options.prefill_chunk])
    before = resident_bytes() - cache_bytes(engine)
    fill = Finding(seconds=own.prefill(prompt), resident_growth_bytes=resident_bytes() - before, peers={})
    for arm, peer in peers.items():
        progress(f"filling the cache of {arm} with {len(prompt)} tokens")
        fill.peers[arm] = peer.prefill(prompt)
    fastest = min(fill.peers.values(), default=None)
    return fill.plus(peer_seconds=fastest, token_bytes=len(prompt) * token_bytes(engine))


def _fill_rows(fill: Finding, depth: int) -> list[Cells]:
    times = {"forerun": fill.seconds, **fill.peers}
    rows: list[Cells] = [(arm, f"{depth / x:.1f} tokens/s, {x:.1f} s") for arm, x in times.items()]
    rows += [(f"forerun / {arm}", f"{x / fill.seconds:.2f}x") for arm, x in fill.peers.items()]
    growth, share = format_size(fill.resident_growth_bytes), fill.resident_growth_bytes / fill.token_bytes
    return [*rows, ("memory grew by", f"{growth}, {share:.2f}x the tokens' {format_size(fill.token_bytes)}")]
