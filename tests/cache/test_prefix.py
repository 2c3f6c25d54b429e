import random

import pytest
from cache.ledger import Ledger, address, related_text

from forerun.cache.prefix import NEVER, PageTable
from forerun.cache.table import shared_length
from forerun.plan.shapes import PAGE


def fill(ledger, tokens):
    """A table that holds `tokens`, and how many of them the cache already had."""
    table = PageTable()
    ledger.cache.adopt(table, tokens, len(tokens))
    known = table.length
    assert ledger.cache.reserve(table, len(tokens))
    ledger.write(table, tokens[known:])
    ledger.cache.advance(table, tokens[known:])
    return table, known


@pytest.mark.parametrize("seed", range(96))
def test_every_slot_and_state_holds_its_text_whatever_the_order_of_calls(seed):
    rng = random.Random(seed)
    states, lossy_from = rng.choice([1, 3, 9]) * (seed % 2), NEVER if seed % 3 else rng.choice([2, 64, 90])
    windows = [(rng.choice([1, 20, 65, 66, 130]), rng.randint(2, 12)) for _ in range(seed // 32)]
    ledger = Ledger(rng.randint(2, 14), rng.choice([0, 2, None]), states, lossy_from, windows)
    cache, texts = ledger.cache, {}
    for _ in range(250):
        if len(texts) < rng.randint(1, 5):
            texts[PageTable(prompt=rng.choice([0, 64, 100, 260]))] = related_text(rng, 260)
        table = rng.choice(list(texts))
        tokens, action = texts[table], rng.random()
        if action < 0.3:
            before, reusable = table.length, rng.randint(0, len(tokens))
            cache.adopt(table, tokens, reusable)
            assert before <= table.length <= max(before, reusable)
        elif action < 0.8:
            added = tokens[table.length : table.length + rng.choice([1, 10, 64, 100])]
            if cache.reserve(table, table.length + len(added) + rng.choice([0, 70])) and rng.random() < 0.9:
                ledger.write(table, added)
                cache.advance(table, added)
                if action < 0.5:
                    cache.checkpoint(table)
        elif action < 0.99:
            cache.release(table, keep=action < 0.95)
            del texts[table]
        else:
            cache.clear()
        ledger.check(texts)


@pytest.mark.parametrize("shared", [0, 1, 63, 64, 65, 128, 149, 150])
@pytest.mark.parametrize("released", [False, True])
def test_a_prefix_is_reused_to_the_token(shared, released):
    ledger, first = Ledger(8), list(range(150))
    table, _ = fill(ledger, first)
    if released:
        ledger.cache.release(table)
    second = [*first[:shared], 999]
    other, known = fill(ledger, second)
    assert known == shared
    ledger.check({table: first, other: second})


@pytest.mark.parametrize("seed", range(4))
def test_the_longest_prefix_is_found_among_many_siblings(seed):
    rng, ledger, earlier = random.Random(seed), Ledger(200), [[]]
    for _ in range(60):
        tokens = rng.choice(earlier)[: rng.randrange(2 * PAGE)]
        tokens += rng.choices(range(3), k=rng.randint(1, PAGE))
        table, known = fill(ledger, tokens)
        assert known == max(shared_length(tokens, other) for other in earlier)
        earlier.append(tokens)
        if rng.random() < 0.7:
            ledger.cache.release(table)


def test_full_pages_are_held_once():
    ledger = Ledger(8)
    for tail in range(3):
        fill(ledger, [*range(2 * PAGE), 500 + tail])
    assert ledger.cache.pool.taken == 2 + 3


def test_the_prefix_unused_for_longest_is_evicted_from_its_end():
    ledger = Ledger(4)
    old, recent = [1] * 2 * PAGE, [2] * 2 * PAGE
    for tokens in (recent, old, recent, [3] * PAGE):
        ledger.cache.release(fill(ledger, tokens)[0])
    assert fill(ledger, recent)[1] == 2 * PAGE
    assert fill(ledger, old)[1] == PAGE


def test_a_reservation_that_fails_takes_and_evicts_nothing():
    ledger, table = Ledger(3), PageTable()
    ledger.cache.release(fill(ledger, [1] * PAGE)[0])
    assert not ledger.cache.reserve(table, 3 * PAGE + 1)
    assert not table.pages
    assert fill(ledger, [1] * PAGE)[1] == PAGE


def test_idle_pages_past_their_limit_are_reused_before_the_pool_grows():
    ledger = Ledger(100, idle_limit=3)
    for token in range(30):
        ledger.cache.release(fill(ledger, [token] * PAGE)[0])
    assert ledger.cache.pool.size == 4


def test_gathering_a_path_across_a_page_edge_makes_it_contiguous():
    ledger = Ledger(4)
    table, _ = fill(ledger, [1] * 62)
    ledger.cache.reserve(table, 70)
    for slot in range(62, 70):
        ledger.slots[address(table, slot)] = slot
    ledger.cache.gather(table, 62, [62, 64, 65, 69])
    assert [ledger.slots[address(table, slot)] for slot in range(62, 66)] == [62, 64, 65, 69]
