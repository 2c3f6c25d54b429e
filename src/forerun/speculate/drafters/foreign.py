"""A draft model with another tokenizer. It reads the text's bytes, and its guesses are split again.

The two models' tokens end in different places. A text may end inside the draft's next token, so the last word
stays a branch of the draft's tree, where a longer token can still complete it. And a token of the draft's may
be only the start of the target's, as "." is of ".\\n\\n", so what it guesses next revises the guess before.
"""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from forerun import _native
from forerun.load import Checkpoint
from forerun.plan.batch import Logits, Segment
from forerun.speculate.drafters.model import DraftModel
from forerun.speculate.drafters.model_proposer import CATCH_UP, Answer, ModelProposer
from forerun.speculate.retokenizing import Retemplating, Splitter
from forerun.speculate.tree import DraftContext, Node

_LEAST_ODDS = 0.004  # of a candidate, against the draft's best
_MOST_OPEN = 4  # tokens of one word that stay out of the draft's trunk
_ONE_WORD = re.compile(
    rb"[A-Za-z\x80-\xff]{2}| [\x80-\xff]|\s\s"
)  # two bytes that a longer token may yet join


class _Place(NamedTuple):
    """Where a node's text ends for the draft."""

    base: Node  # in the draft's tree
    open: bytes  # after that: what more text could split otherwise


@dataclass
class _Shadow:
    """A sequence in the draft's tokens. All from `root` on belongs to one step."""

    context: DraftContext
    open: bytes = b""
    followed: int = 0  # the target's tokens that are in the two above
    root: Node | None = None
    places: dict[Node, _Place] = field(default_factory=dict)
    heard: dict[Node, dict[int, float]] = field(default_factory=dict)  # the draft's chances, by its nodes
    offers: dict[Node, dict[int, float]] = field(default_factory=dict)  # the same in the target's terms
    unrevised: dict[Node, float] = field(default_factory=dict)  # a guess's chance before it was asked about


class Bridge:
    """All that is worked out once for a pair of models."""

    def __init__(self, target: Checkpoint, draft: Checkpoint, vocabulary: int) -> None:
        self.vocabulary = vocabulary  # the target's, which its tokenizer may exceed
        self.ours, self.theirs = Splitter(target.tokenizer), Splitter(draft.tokenizer)
        self.retemplated = Retemplating(target, draft)
        self.their_ends, self.our_end = draft.end_tokens, min(target.end_tokens, default=None)

    def their_tokens(self, data: bytes) -> tuple[int, ...]:
        """Some tokenizers join line breaks only at the very end of a text, which this is not."""
        if data.endswith(b"\n\n") and self.theirs.spell((more := self.theirs.split(data + b"A"))[-1]) == b"A":
            return more[:-1]
        return self.theirs.split(data)

    def settle(self, data: bytes) -> tuple[tuple[int, ...], bytes]:
        """The draft's tokens that more text would hardly change, and the bytes after them."""
        tokens, spell = self.their_tokens(data), self.theirs.spell
        count = max(len(tokens) - 1, 0)
        while count > max(len(tokens) - _MOST_OPEN, 0) and _one_word(
            *map(spell, tokens[count - 1 : count + 1])
        ):
            count -= 1
        return tokens[:count], self.theirs.join(tokens[count:])


class ForeignDraft(ModelProposer):
    def __init__(self, model: DraftModel, bridge: Bridge) -> None:
        self.name, self.runner = model.name, model.runner
        self.model = model
        self._bridge = bridge
        self._shadows: dict[DraftContext, _Shadow] = {}
        self._revised: dict[Node, dict[int, float]] = {}

    def rows(self, node: Node) -> int:
        return 1 if node.parent else 3

    def restore(self, root: Node) -> bool:
        return self.model.restore(self._root(root))

    def uncached(self, root: Node) -> int:
        return self.model.uncached(self._root(root))

    def catch_up(self, root: Node, window: int, most: int = CATCH_UP) -> bool:
        own = self._root(root)
        # Both are counts of the target's tokens. The whole text is another count of the draft's.
        window, most = (max(x, own.length) if x >= root.length else x for x in (window, most))
        ready = self.model.catch_up(own, window, most)
        self.tokens_read = self.model.tokens_read
        return ready

    def ask(self, nodes: list[Node]) -> Iterator[Answer]:
        wanted: dict[Node, _Shadow] = {}
        tips: dict[Node, Node] = {}
        for node in nodes:
            shadow = self._shadows[node.context]
            base, rest = self._place(shadow, node)
            tips[node] = _descend(base, self._bridge.their_tokens(rest))
            wanted |= dict.fromkeys(_unheard(tips[node], shadow), shadow)
        for own, ids, values in self.model.ask(list(wanted)):
            odds = _native.odds(values, 1).tolist()
            total = sum(odds)
            pairs = zip(ids.tolist(), odds, strict=True)
            wanted[own].heard[own] = {token: x / total for token, x in pairs if x > _LEAST_ODDS}
        for node in nodes:
            shadow = self._shadows[node.context]
            if tips[node] in shadow.heard:
                shadow.offers[node] = self._offer(shadow, node)
                yield _answer(node, shadow.offers[node])

    def revised(self) -> Iterator[Answer]:
        while self._revised:
            yield _answer(*self._revised.popitem())

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        if (shadow := self._shadows.get(root.context)) and (own := shadow.root):
            self._follow(shadow, root.context)
            self.model.learn(own, rows, logits, first_row)

    def release(self, context: DraftContext) -> None:
        self._revised.clear()
        if shadow := self._shadows.pop(context, None):
            self.model.release(shadow.context)

    def forget(self) -> None:
        self.model.forget()

    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment | None:
        raise NotImplementedError("its model makes the passes")

    def _root(self, root: Node) -> Node:
        context, bridge = root.context, self._bridge
        if (shadow := self._shadows.get(context)) is None:
            # The draft reads no more than its context, so a longer prompt is not worth encoding.
            prompt = context.text[: context.prompt_length - context.picture_rows][-2 * self.runner.context :]
            tokens, rest = bridge.settle(bridge.retemplated(bridge.ours.join(prompt)))
            own = [0] * (2 - len(tokens)) + list(tokens)  # a node looks two tokens back
            theirs = replace(context, tokens=own, prompt_length=len(own), picture_runs=())
            shadow = self._shadows[context] = _Shadow(theirs, rest, context.prompt_length)
        if shadow.followed < root.length:
            self._follow(shadow, context)
        shadow.root = shadow.root or Node(shadow.context)
        return shadow.root

    def _follow(self, shadow: _Shadow, context: DraftContext) -> None:
        new = self._bridge.ours.join(context.tokens[shadow.followed :])
        tokens, shadow.open = self._bridge.settle(shadow.open + new)
        shadow.context.tokens.extend(tokens)
        shadow.followed, shadow.places, shadow.offers, shadow.unrevised = len(context.tokens), {}, {}, {}
        # A root that stays is in the draft's cache, and cannot be asked about again.
        shadow.root = None if tokens else shadow.root
        shadow.heard = {x: heard for x, heard in shadow.heard.items() if x is shadow.root}

    def _place(self, shadow: _Shadow, node: Node) -> _Place:
        if node.parent is None:
            return _Place(self._root(node), shadow.open)
        if node not in shadow.places:
            base, rest = self._place(shadow, node.parent)
            tokens, rest = self._bridge.settle(rest + self._bridge.ours.spell(node.token))
            shadow.places[node] = _Place(_descend(base, tokens), rest)
        return shadow.places[node]

    def _continuations(self, shadow: _Shadow, node: Node) -> Iterator[tuple[bytes | None, float, bool]]:
        """The bytes that may follow, or None for the end; their odds; and whether they start a token."""
        bridge, spell = self._bridge, self._bridge.theirs.spell
        (at, rest), reached = self._place(shadow, node), 1.0
        for token in bridge.their_tokens(rest):
            heard = shadow.heard.get(at, {})
            for longer, chance in heard.items():
                if len(data := spell(longer)) > len(rest) and data.startswith(rest):
                    yield data[len(rest) :], reached * chance, False
            reached *= heard.get(token, _LEAST_ODDS / 4)
            at, rest = at.child(token), rest[len(spell(token)) :]
        for token, chance in shadow.heard.get(at, {}).items():
            yield None if token in bridge.their_ends else spell(token), reached * chance, True

    def _offer(self, shadow: _Shadow, node: Node) -> dict[int, float]:
        """The chance of each next token. What would lengthen the node's own token goes to an ancestor."""
        ours, word = self._bridge.ours, [node]
        while (before := word[0].parent) and _one_word(ours.spell(before.token), ours.spell(word[0].token)):
            word.insert(0, before)
        written = tuple(x.token for x in word)
        data = ours.join(written)
        joinable, spaced = ours.split(data) == written, data[-1:].isspace()
        offer: dict[int, float] = {}
        joined: list[tuple[tuple[int, ...], float]] = []
        after: tuple[int, ...]
        for more, odds, fresh in self._continuations(shadow, node):
            if more is None:
                after = () if self._bridge.our_end is None else (self._bridge.our_end,)
            elif not joinable or (more[:1] == b" " and not spaced):
                after = ours.split(more)
            elif (after := ours.split(data + more))[: len(word)] == written:
                after = after[len(word) :]
            else:
                joined += [(after, odds)] if fresh else []  # the others were offered whole already
                continue
            if after and after[0] < self._bridge.vocabulary:
                offer[after[0]] = offer.get(after[0], 0) + odds
        total = sum(offer.values()) + sum(odds for _, odds in joined)
        for tokens, odds in joined:
            self._revise(shadow, word, tokens, odds / total)
        return {token: odds / total for token, odds in offer.items()}

    def _revise(self, shadow: _Shadow, word: list[Node], tokens: tuple[int, ...], share: float) -> None:
        """That share of the texts that go on with `word` is split as `tokens` instead."""
        for i, node in reversed(list(enumerate(word))):
            if not node.parent or node.token not in (offer := shadow.offers.get(node.parent, {})):
                return
            share *= shadow.unrevised.setdefault(node, offer[node.token])
            offer[node.token] = max(offer[node.token] - share, 1e-9)
            self._revised[node.parent] = offer
            if i < len(tokens) and tokens[:i] == tuple(x.token for x in word[:i]):
                if tokens[i] < self._bridge.vocabulary:
                    offer[tokens[i]] = offer.get(tokens[i], 0) + share
                return


def _one_word(left: bytes, right: bytes) -> bool:
    return bool(_ONE_WORD.match(left[-1:] + right[:1]))


def _descend(node: Node, tokens: tuple[int, ...]) -> Node:
    for token in tokens:
        node = node.child(token)
    return node


def _unheard(tip: Node, shadow: _Shadow) -> list[Node]:
    """The nodes on the way to this one that the draft has not run, from the top."""
    path: list[Node] = []
    node: Node | None = tip
    while node and node not in shadow.heard:
        path.insert(0, node)
        node = node.parent
    return path


def _answer(node: Node, offer: dict[int, float]) -> Answer:
    best = sorted(offer, key=offer.__getitem__, reverse=True)
    return node, np.array(best, np.int32), np.array([_native.log(offer[x]) for x in best], np.float32)
