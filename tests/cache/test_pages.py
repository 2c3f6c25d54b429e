"""Prompt pages and decode pages, in one pool."""

import pytest
from cache.ledger import Ledger

from forerun.cache.prefix import PageTable
from forerun.plan.shapes import PAGE

PROMPT, DECODE = "0213", "0132"


def layouts(ledger, prompt, pages):
    table = PageTable(prompt=prompt)
    assert ledger.cache.reserve(table, pages * PAGE)
    found = [ledger.layouts[page] for page in table.pages]
    ledger.cache.release(table)
    ledger.check({})
    return found


@pytest.mark.parametrize(("prompt", "count"), [(0, 0), (1, 1), (PAGE, 1), (PAGE + 1, 2), (3 * PAGE, 3)])
def test_a_page_that_begins_in_the_prompt_has_the_prompts_layout(prompt, count):
    assert layouts(Ledger(20), prompt, 3) == [PROMPT] * count + [DECODE] * (3 - count)


def test_freed_pages_are_reused_for_their_own_layout():
    ledger = Ledger(20)
    for _ in range(5):
        assert layouts(ledger, 2 * PAGE, 4) == [PROMPT, PROMPT, DECODE, DECODE]
    assert ledger.cache.pool.size == 4


def test_at_the_limit_either_layout_serves():
    ledger = Ledger(4)
    layouts(ledger, 4 * PAGE, 4)
    assert layouts(ledger, 0, 4) == [PROMPT] * 4


def test_when_the_system_refuses_a_slab_either_layout_serves(monkeypatch):
    def refuse(count, layout, groups):
        raise MemoryError

    ledger = Ledger(20)
    layouts(ledger, 2 * PAGE, 2)
    monkeypatch.setattr(ledger, "add_pages", refuse)
    assert layouts(ledger, 0, 2) == [PROMPT] * 2
    with pytest.raises(MemoryError):
        layouts(ledger, 0, 3)
