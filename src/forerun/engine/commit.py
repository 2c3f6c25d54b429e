"""The only place where a token becomes real: in its sequence, and then in the cache."""

from forerun.engine.rows import SequenceRows
from forerun.engine.scheduler import Scheduler
from forerun.errors import ForerunError, GpuMemoryError, UnavailableError
from forerun.runtime.runner import KeptRows, Runner


def commit(rows: SequenceRows, runner: Runner, scheduler: Scheduler) -> None:
    sequence = rows.work.sequence
    try:
        accepted = _take(rows)
    except ForerunError as error:
        scheduler.finish(sequence, error)
        return
    try:
        _store(rows, accepted, runner)
    except GpuMemoryError as error:
        sequence.result = UnavailableError(str(error))
    if sequence.result is not None:
        scheduler.finish(sequence, sequence.result)


def _take(rows: SequenceRows) -> list[int]:
    """One token at a time, however many were guessed. Gives the tree's nodes that the text goes on from."""
    sequence, accepted = rows.work.sequence, []
    for draw in rows.verify():
        sequence.commit(draw, rows.logits)
        if sequence.result is not None:
            break
        if draw.node is not None:
            accepted.append(draw.node)
    return accepted


def _store(rows: SequenceRows, accepted: list[int], runner: Runner) -> None:
    """The trunk and the accepted guesses become the table's text."""
    sequence, table, cache = rows.work.sequence, rows.work.sequence.table, runner.cache
    tree = table.length + rows.work.count  # its first slot
    tokens = sequence.tokens[table.length : tree + len(accepted)]
    if accepted:
        cache.gather(table, tree, [tree + node for node in accepted])
    last = rows.first_logits + rows.work.wanted + (accepted[-1] if accepted else -1)
    for read in runner.readers:
        answered = len(accepted) + 1 if rows.work.wanted else 0
        read(KeptRows(table, tokens, rows.logits, rows.kept(accepted), answered, sequence.stats, last))
    cache.advance(table, sequence.keys[table.length : tree + len(accepted)] if sequence.pictured else tokens)
    if cache.recurrent and table.length in sequence.boundaries:
        cache.checkpoint(table)
