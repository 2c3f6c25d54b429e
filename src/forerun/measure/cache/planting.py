"""A deep cache made cheaply, for timing."""

from collections.abc import Sequence

from forerun.cache.prefix import PageTable
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.plan.shapes import PAGE


def plant(llm: LLM, tables: list[PageTable], prompts: list[list[int]], stops: Sequence[int] = ()) -> None:
    """Computes one page, and files copies of it as the prompts' cache. Attention takes as long over them.

    A recurrent model can resume at the end, and at each of `stops`.
    """
    cache, length = llm._runner.cache, len(prompts[0])
    if not all(cache.reserve(table, length) for table in tables):
        raise too_small(len(tables), length)
    source, *targets = (page for table in tables for page in table.pages)
    for table in tables if cache.recurrent else tables[:1]:  # each state must hold numbers
        llm._runner.backend.run([llm._runner.segment(table, (prompts[0] * 2)[:PAGE], logits=1)])
    for target in targets:
        cache.pool.copy(*(list(range(page * PAGE, (page + 1) * PAGE)) for page in (source, target)))
    for table, prompt in zip(tables, prompts, strict=True):
        for end in sorted({*stops, length} - {0}) if cache.recurrent else [length]:
            cache.reserve(table, end)
            cache.advance(table, prompt[table.length : end])
            cache.checkpoint(table)


def too_small(sequences: int, depth: int) -> ForerunError:
    return ForerunError(f"the cache cannot hold {sequences} x {depth} tokens; lower depth or raise memory")
