"""A smaller model as the drafter. It is asked about many nodes at once: a pass reads all its weights."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from forerun.cache.prefix import PageTable
from forerun.plan.batch import Logits, Segment
from forerun.runtime.runner import Runner
from forerun.speculate.drafters.base import Source
from forerun.speculate.tree import ROOT, Node, Subject

LEAST_WINDOW = 64  # tokens of text that the draft reads, however little time there is
_SINKS = 4  # the first tokens stay when the middle is left out: attention leans on them
_MOST_NODES = 200  # in one sequence's tree of asked nodes
_INLINE = 8  # unread tokens that share a pass with nodes; more are a catch-up of their own
CATCH_UP = 2048  # tokens in one step, so that a step stays short


@dataclass
class _Reading:
    """How far the draft has read one sequence."""

    table: PageTable
    skipped: int  # tokens after the sinks that it leaves out
    text: list[int] = field(default_factory=list)  # as it reads the sequence in this step
    slots: dict[Node, int] = field(default_factory=dict)  # this step's nodes, numbered from the text's end
    parents: list[int] = field(default_factory=list)


class DraftModel(Source):
    trust = ((1, 0), (0.75, -0.6))

    def __init__(self, name: str, runner: Runner, vocabulary: int, vouched: bool = False) -> None:
        self.name = name
        self.runner = runner
        self.vouched = vouched
        self.tokens_read = 0  # in catching up
        self._vocabulary = vocabulary  # ids that it can read; the target may have more, as padding
        self._readings: dict[Subject, _Reading] = {}

    def unread(self, root: Node) -> int | None:
        """Tokens that its next pass has to read first, or None if it has not begun on this sequence."""
        reading = self._readings.get(root.subject)
        if reading is None:
            return None
        return 0 if reading.slots else root.length - reading.skipped - reading.table.length

    def catch_up(self, root: Node, window: int, most: int = CATCH_UP) -> bool:
        """Reads all but the last few tokens, of at most about `window`. False if it is not yet ready.

        A text of more than `most` tokens is read over several steps.
        """
        subject, cache = root.subject, self.runner.cache
        reading = self._readings.get(subject)
        if reading and reading.slots:
            return True
        room = self.runner.context
        window = min(max(window, LEAST_WINDOW), room if root.length < room else room // 2)
        if reading is None or self._should_restart(reading, root.length, window):
            self.release(subject)
            skipped = max(root.length - max(window, _SINKS + 1), 0)
            reading = self._readings[subject] = _Reading(
                PageTable(prompt=max(subject.prompt_length - skipped, 0)), skipped
            )
        text = subject.tokens[:_SINKS] + subject.tokens[_SINKS + reading.skipped :]
        if max(text[reading.table.length :]) >= self._vocabulary:
            text = [token if token < self._vocabulary else 0 for token in text]
        reading.text, table = text, reading.table
        if len(text) - table.length > _INLINE:
            cache.adopt(table, text, len(text) - 1)
            end = min(len(text) - 1, table.length + most)
            while table.length < end:
                chunk = text[table.length : min(table.length + self.runner.capacity.rows, end)]
                if not cache.reserve(table, table.length + len(chunk)):
                    break
                self.runner.run([Segment(chunk, table.length, table.pages, [], 0)])
                cache.advance(table, chunk)
                self.tokens_read += len(chunk)
        return len(text) - table.length <= _INLINE

    def ask(self, nodes: list[Node]) -> Iterator[tuple[Node, NDArray[np.int32], NDArray[np.float32]]]:
        """The best ids and logits after each node that there is room for. Parents come before children."""
        by_subject: dict[Subject, list[Node]] = {}
        for node in nodes:
            by_subject.setdefault(node.subject, []).append(node)
        batch: list[Segment] = []
        asked: list[Node] = []
        free = self.runner.capacity.rows
        for subject, own in by_subject.items():
            if free < len(own) + _INLINE and batch:
                yield from self._run(batch, asked)
                batch, asked, free = [], [], self.runner.capacity.rows
            if segment := self._segment(self._readings[subject], own):
                batch.append(segment)
                asked += own
                free -= len(segment.tokens)
        if batch:
            yield from self._run(batch, asked)

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        """Keeps the keys and values of the nodes that came true."""
        reading = self._readings.get(root.subject)
        if reading and reading.slots:
            table, trunk = reading.table, len(reading.text)
            kept = [node for node, _ in root.committed()[1:] if node in reading.slots]
            self.runner.cache.gather(table, trunk, [trunk + reading.slots[node] for node in kept])
            self.runner.cache.advance(table, reading.text[table.length :] + self._readable(kept))
            reading.slots, reading.parents = {}, []

    def release(self, subject: Subject) -> None:
        if reading := self._readings.pop(subject, None):
            self.runner.cache.release(reading.table)

    def forget(self) -> None:
        self.runner.cache.clear()

    def _should_restart(self, reading: _Reading, length: int, window: int) -> bool:
        held = length - reading.skipped
        out_of_room, far_behind = held > self.runner.context, held - reading.table.length > 2 * window
        return out_of_room or far_behind or min(window, length) >= 1.5 * held

    def _readable(self, nodes: list[Node]) -> list[int]:
        return [node.token if node.token < self._vocabulary else 0 for node in nodes]

    def _segment(self, reading: _Reading, nodes: list[Node]) -> Segment | None:
        table, slots, parents = reading.table, reading.slots, reading.parents
        guesses = [node for node in nodes if node.parent]
        if slots:
            start, tokens = len(reading.text) + len(parents), self._readable(guesses)
        else:
            start, tokens = table.length, reading.text[table.length :] + self._readable(guesses)
        if len(parents) + len(guesses) > _MOST_NODES or not self.runner.cache.reserve(
            table, start + len(tokens)
        ):
            return None
        for node in nodes:
            slots[node] = len(parents) if node.parent else ROOT
            if node.parent:
                parents.append(slots[node.parent])
        return Segment(tokens, start, table.pages, parents, len(nodes))

    def _run(
        self, batch: list[Segment], nodes: list[Node]
    ) -> Iterator[tuple[Node, NDArray[np.int32], NDArray[np.float32]]]:
        logits = self.runner.run(batch)
        for row, node in enumerate(nodes):
            if math.isfinite(logits.log_sums.item(row)):
                yield node, logits.top_ids[row], logits.top_values[row]
