"""A sliding-window group gives back the pages behind its window, and keeps those that requests go on from."""

import pytest
from cache.ledger import Ledger

from forerun.cache.prefix import PageTable
from forerun.plan.shapes import PAGE

WINDOW = 4 * PAGE


@pytest.fixture
def ledger():
    return Ledger(400, windows=[(WINDOW, 400)])


def serve(ledger, prompt, answer=()):
    """Runs a request in steps of up to two pages, and gives how many tokens came from the cache."""
    cache, table, tokens = ledger.cache, PageTable(prompt=len(prompt)), [*prompt, *answer]
    cache.adopt(table, prompt, len(prompt) - 1)
    known = table.length
    while step := tokens[table.length : table.length + 2 * PAGE]:
        assert cache.reserve(table, table.length + len(step))
        ledger.write(table, step)
        cache.advance(table, step)
    ledger.check({table: tokens})
    cache.release(table)
    return known


def held(ledger):
    return ledger.cache.windows[0].pool.size


def test_a_long_text_takes_a_few_windows_of_pages(ledger):
    serve(ledger, list(range(5000)), range(5000))
    assert ledger.cache.pool.taken == 157
    assert held(ledger) <= 16  # two windows before the prompt's end, and the one in sight


def test_a_conversation_is_resumed_to_the_token_and_does_not_grow(ledger):
    text = []
    for turn in range(30):
        prompt, answer = text + [turn] * 130, [turn + 100] * 170
        assert serve(ledger, prompt, answer) == len(text)
        text = prompt + answer
    assert held(ledger) <= 16


def test_a_prompt_is_repeated_or_its_end_changed_after_a_long_answer(ledger):
    prompt = list(range(3000))
    serve(ledger, prompt, range(2000))
    assert serve(ledger, prompt) == 2999
    assert serve(ledger, [*prompt[:2800], 0, 0]) == 2800


def test_a_long_shared_start_is_computed_twice_and_then_kept(ledger):
    shared = list(range(1000))
    assert [serve(ledger, shared + [own] * 2000) for own in range(4)] == [0, 0, 1000, 1000]


def test_a_text_within_the_window_is_reused_from_anywhere(ledger):
    serve(ledger, list(range(WINDOW)))
    assert [serve(ledger, [*range(n), 999, 0]) for n in (1, 64, 100, 255)] == [1, 64, 100, 255]


def test_one_sequence_never_needs_more_than_its_window_and_one_step():
    ledger = Ledger(400, windows=[(WINDOW, 7)])
    for start in (1, 63, 64):
        serve(ledger, [start] * start)
        assert serve(ledger, [start] * 3000) == start


def test_when_the_system_refuses_a_window_page_the_table_is_as_it_was(ledger, monkeypatch):
    def refuse(count):
        raise MemoryError

    table = PageTable()
    ledger.cache.reserve(table, 1)
    monkeypatch.setattr(ledger.cache.windows[0].pool, "_add", refuse)
    with pytest.raises(MemoryError):
        ledger.cache.reserve(table, 3 * PAGE)
    assert len(table.pages) == 1
    ledger.check({table: []})
