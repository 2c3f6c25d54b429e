"""A backend that computes nothing and remembers everything, and the cache's invariants."""

from collections import Counter

from forerun.cache.hybrid import HybridCache
from forerun.cache.layouts import page_pool
from forerun.cache.pools import StatePool
from forerun.cache.prefix import NEVER, PrefixCache
from forerun.cache.window import WindowPages
from forerun.plan.layout import Layouts
from forerun.plan.shapes import PAGE

ROWS = 3 * PAGE  # in one step
LAYOUTS = Layouts(prompt="0213", decode="0132")


class Ledger:
    """A slot holds a hash of the text up to its token, as keys and values depend on just that.

    Group 0 keeps every position. Each of `windows`, a size and a count of pages, is one more group.
    """

    def __init__(self, pages, idle_limit=None, states=0, lossy_from=NEVER, windows=()):
        self.groups = [[] for _ in range(1 + len(windows))]
        self.slots, self.sizes = self.groups[0], [size for size, _ in windows]
        self.layouts = []  # by page
        pool = page_pool(self, [0], 4 << 20, pages, LAYOUTS)
        self.states = []  # each holds the hash of its text
        idle_limit = pages if idle_limit is None else idle_limit
        own = [
            WindowPages(group, size, ROWS, page_pool(self, [group], 8 << 20, limit, Layouts()), idle_limit)
            for group, (size, limit) in enumerate(windows, 1)
        ]
        self.cache = PrefixCache(pool, idle_limit, own, lossy_from)
        if states:
            self.cache = HybridCache(pool, idle_limit, StatePool(self, states), 4, own, lossy_from)

    def add_pages(self, count, layout, groups):
        self.groups[groups[0]] += [None] * (count * PAGE)
        self.layouts += [layout] * count * (groups == [0])

    def copy_slots(self, sources, targets, groups):
        slots = self.groups[groups[0]]
        for source, target in zip(sources, targets, strict=True):
            slots[target] = slots[source]

    def add_states(self, count):
        self.states += [None] * count

    def copy_state(self, source, target):
        self.states[target] = self.states[source]

    def write(self, table, tokens):
        """Fills the slots after the table's text, as a step would."""
        state = self.slots[address(table, table.length - 1)] if table.length else 0
        for slot, token in enumerate(tokens, table.length):
            guessed = slot >= self.cache.exact_length(table)
            state = self.slots[address(table, slot)] = hash((state, token, guessed))
            for group, pages in table.windows.items():
                self.groups[group][pages[slot // PAGE] * PAGE + slot % PAGE] = state
        if self.cache.recurrent:
            self.states[table.state] = state

    def check(self, texts):
        """`texts` maps every live table to its tokens."""
        cache, pool = self.cache, self.cache.pool
        users = Counter(node for table in texts for node in table.nodes)
        idle = {node: order for order, node in enumerate(cache._idle)}
        pages = list(pool._free)
        pages += [page for table in texts for page in table.pages[len(table.nodes) :]]
        nodes, below = set(), [(node, 0) for node in cache._root.children]
        while below:
            node, state = below.pop()
            nodes.add(node)
            pages.append(node.page)
            for slot, token in enumerate(node.tokens, node.page * PAGE):
                state = hash((state, token, False))
                assert self.slots[slot] == state
            assert node.users == users[node]
            assert (node in idle) == (not node.users)
            assert len(node.tokens) == PAGE or (node.users <= 1 and not node.children)
            if node.parent in idle:
                assert idle[node] < idle[node.parent]
            below += [(child, state) for child in node.children]
        assert nodes == {*users, *idle}
        assert sorted(pages) == list(range(pool.size))
        assert pool.size <= pool.limit
        assert self.layouts == pool._layout_of
        for table, tokens in texts.items():
            shared = min(table.length, cache.exact_length(table))
            assert [token for node in table.nodes for token in node.tokens] == tokens[:shared]
            assert [node.page for node in table.nodes] == table.pages[: len(table.nodes)]
        if cache.recurrent:
            self._check_states(texts, nodes)
        for window, size in zip(cache.windows, self.sizes, strict=True):
            self._check_window(window, size, texts, nodes)

    def _check_window(self, window, size, tables, nodes):
        pool, slots = window.pool, self.groups[window.group]
        assert sorted([*window._own.values(), *pool._free]) == list(range(pool.size))
        assert pool.size <= pool.limit
        held = set()
        for table in tables:
            pages = table.windows.get(window.group, [])
            assert len(pages) == len(table.pages)
            for slot in range(max(table.length + 1 - size, 0), table.length):
                assert pages[slot // PAGE] >= 0
                assert slots[pages[slot // PAGE] * PAGE + slot % PAGE] == self.slots[address(table, slot)]
            assert sum(page >= 0 for page in pages[: table.length // PAGE]) <= size // PAGE + 1
            held.update(page for page in pages if page >= 0)
        assert window.available == pool.limit - len(held)
        assert set(window._idle) <= {node.page for node in nodes}
        for node in nodes:
            if (page := window.own(node.page)) is not None:
                count = len(node.tokens)
                assert slots[page * PAGE :][:count] == self.slots[node.page * PAGE :][:count]

    def _check_states(self, tables, nodes):
        cache, pool = self.cache, self.cache.states
        held = [table.state for table in tables if table.state >= 0]
        assert sorted([*held, *cache._kept, *pool._free]) == list(range(pool.size))
        assert pool.size <= pool.limit
        filed = {state: (node, n) for node, own in cache._filed.items() for n, state in own.items()}
        assert filed == cache._kept
        for state, (node, length) in filed.items():
            assert node in nodes
            assert self.states[state] == self.slots[node.page * PAGE + length - 1]
        for table in tables:
            assert (
                not table.length or self.states[table.state] == self.slots[address(table, table.length - 1)]
            )


def address(table, slot):
    return table.pages[slot // PAGE] * PAGE + slot % PAGE


def related_text(rng, longest):
    """Texts from here share prefixes that end anywhere in a page, and often at its edge."""
    length = min(
        rng.choice([rng.randint(1, longest), rng.randint(1, 4) * PAGE + rng.randint(-1, 1)]), longest
    )
    tokens = [position % 7 for position in range(length)]
    for _ in range(rng.randrange(3)):
        tokens[rng.choice([0, 20, 63, 64, 100, 128, 150]) % length] = 9
    return tokens
