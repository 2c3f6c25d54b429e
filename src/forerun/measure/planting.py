"""A deep cache made cheaply, for timing."""

from forerun.cache.prefix import PageTable
from forerun.errors import ForerunError
from forerun.llm import LLM
from forerun.plan.batch import Segment
from forerun.plan.shapes import PAGE


def plant(llm: LLM, tables: list[PageTable], prompts: list[list[int]]) -> None:
    """Computes one page, and files copies of it as the prompts' cache. Attention takes as long over them."""
    cache, length = llm._runner.cache, len(prompts[0])
    if not all(cache.reserve(table, length) for table in tables):
        raise too_small(len(tables), length)
    source, *targets = (page for table in tables for page in table.pages)
    llm._runner.backend.run([Segment((prompts[0] * 2)[:PAGE], 0, [source], [], 1)])
    for target in targets:
        cache.pool.copy(*(list(range(page * PAGE, (page + 1) * PAGE)) for page in (source, target)))
    for table, prompt in zip(tables, prompts, strict=True):
        cache.advance(table, prompt)


def too_small(sequences: int, depth: int) -> ForerunError:
    return ForerunError(f"the cache cannot hold {sequences} x {depth} tokens; lower depth or raise memory")
