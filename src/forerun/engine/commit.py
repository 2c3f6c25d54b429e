"""The only place where a token becomes real: in its sequence, and then in the cache."""

from collections.abc import Iterator

from forerun.cache.prefix import PrefixCache
from forerun.engine.rows import Rows
from forerun.engine.scheduler import Scheduler
from forerun.errors import ForerunError
from forerun.speculate.verify import Draw


def commit(rows: Rows, path: Iterator[Draw], scheduler: Scheduler) -> None:
    sequence = rows.work.sequence
    try:
        accepted = _take(rows, path)
    except ForerunError as error:
        scheduler.finish(sequence, error)
        return
    _count_hits(rows, accepted, scheduler.cache)
    _store(rows, accepted, scheduler.cache)
    if sequence.result is not None:
        scheduler.finish(sequence, sequence.result)


def _take(rows: Rows, path: Iterator[Draw]) -> list[int]:
    """One token at a time, however many were guessed. Gives the tree's nodes that the text goes on from."""
    sequence, accepted = rows.work.sequence, []
    for draw in path:
        sequence.commit(draw, rows.logits)
        if sequence.result is not None:
            break
        if draw.node is not None:
            accepted.append(draw.node)
    return accepted


def _count_hits(rows: Rows, accepted: list[int], cache: PrefixCache) -> None:
    """Of guessed attention, from the trunk's last row on: earlier ones are recomputed, and were counted."""
    if rows.logits.hits is not None and rows.work.wanted:
        sequence = rows.work.sequence
        first = max(cache.exact_length(sequence.table) - sequence.table.length, rows.work.count - 1)
        sequence.count_hits(rows.logits.hits[:, rows.kept(accepted)[first:]])


def _store(rows: Rows, accepted: list[int], cache: PrefixCache) -> None:
    """The trunk and the accepted guesses become the table's text."""
    sequence, table = rows.work.sequence, rows.work.sequence.table
    tree = table.length + rows.work.count  # its first slot
    tokens = sequence.tokens[table.length : tree + len(accepted)]
    if accepted:
        cache.gather(table, tree, [tree + node for node in accepted])
    if cache.pool.mirror and rows.logits.hidden is not None:
        cache.pool.mirror.follow(table, tokens, rows.logits.hidden[rows.kept(accepted)])
    cache.advance(table, tokens)
    if cache.recurrent and table.length in sequence.boundaries:
        cache.checkpoint(table)
