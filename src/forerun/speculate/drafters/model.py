"""A smaller model as the drafter, with a cache of its own."""

from dataclasses import dataclass, field

from forerun.cache.disk.restore import Restore, StepShare
from forerun.cache.disk.tier import StoredCache
from forerun.cache.prefix import PageTable
from forerun.options import MAX_GUESSES
from forerun.plan.batch import Logits, Segment
from forerun.runtime.runner import Runner
from forerun.speculate.drafters.model_proposer import CATCH_UP, Asked, ModelProposer, readable_tokens
from forerun.speculate.tree import ROOT, DraftContext, Node

LEAST_WINDOW = 64  # tokens of text that the draft reads, however little time there is
_SINKS = 4  # the first tokens stay when the middle is left out: attention leans on them
_INLINE = 8  # unread tokens that share a pass with nodes; more are a catch-up of their own


@dataclass
class _Reading:
    """How far the draft has read one sequence."""

    table: PageTable
    skipped: int  # tokens after the sinks that it leaves out
    adopted: int = 0  # tokens that it had no need to run
    text: list[int] = field(default_factory=list)  # as it reads the sequence in this step
    asked: Asked = field(default_factory=Asked)


class DraftModel(ModelProposer):
    def __init__(self, name: str, runner: Runner, disk: StoredCache | None = None) -> None:
        self.name = name
        self.runner = runner
        self._vocabulary = readable_tokens(runner.plan)  # the target may have more, as padding
        self._readings: dict[DraftContext, _Reading] = {}
        self._disk = disk
        self._restores: dict[DraftContext, Restore | None] = {}  # None once it is over

    def restore(self, root: Node) -> bool:
        """It waits for the disk, so that the clock does not decide in which step the draft is ready."""
        context = root.context
        if self._disk and context.shares and context not in self._restores:
            self._restores[context] = self._disk.restore(self._known(context.text[:-1]))
        if (restore := self._restores.get(context)) and restore.advance(StepShare(None)):
            self._restores[context] = restore = None
        return restore is None

    def uncached(self, root: Node) -> int:
        reading, runner = self._readings.get(root.context), self.runner
        length, half = root.length - root.context.picture_rows, runner.context // 2
        if length >= runner.context:
            return 0 if reading and length - reading.skipped >= half else half
        if reading and not reading.skipped:
            return length - reading.table.length
        return length - runner.cache.held(root.context.text) if root.context.shares else length

    def catch_up(self, root: Node, window: int, most: int = CATCH_UP) -> bool:
        """Reads all but the last few tokens, of at most about `window`. False if it is not yet ready.

        A text of more than `most` tokens is read over several steps.
        """
        context, cache = root.context, self.runner.cache
        reading = self._readings.get(context)
        if reading and reading.asked.slots:
            return True
        while not self.restore(root):
            pass
        if reading is None and self._disk and self.uncached(root) <= LEAST_WINDOW:
            window = root.length  # what was restored leaves less to read than any window would
        room, length, text = self.runner.context, root.length - context.picture_rows, context.text
        window = min(max(window, LEAST_WINDOW), room if length < room else room // 2)
        if reading is None or self._should_restart(reading, length, window):
            self._stop_reading(context)
            skipped = max(length - max(window, _SINKS + 1), 0)
            prompt = max(context.prompt_length - context.picture_rows - skipped, 0)
            reading = self._readings[context] = _Reading(PageTable(prompt=prompt), skipped)
        text = text[:_SINKS] + text[_SINKS + reading.skipped :]
        if max(text[reading.table.length :], default=0) >= self._vocabulary:
            text = self._known(text)
        reading.text, table = text, reading.table
        if len(text) - table.length > _INLINE:
            read = table.length
            cache.adopt(table, text, len(text) - 1 if context.shares else 0)
            start = table.length
            reading.adopted += start - read
            self.runner.prefill(table, text[start : min(len(text) - 1, start + most)])
            self.tokens_read += table.length - start
        return len(text) - table.length <= _INLINE

    def learn(self, root: Node, rows: list[Node], logits: Logits, first_row: int) -> None:
        """Keeps the keys and values of the nodes that came true. A hybrid reads them again, as text."""
        reading = self._readings.get(root.context)
        if reading and reading.asked.slots:
            table, trunk = reading.table, len(reading.text)
            kept = [node for node, _ in root.committed()[1:] if node in reading.asked.slots]
            if self.runner.cache.recurrent:
                kept = []
            self.runner.cache.gather(table, trunk, [trunk + reading.asked.slots[node] for node in kept])
            self.runner.cache.advance(table, reading.text[table.length :] + self._readable(kept))
            reading.asked = Asked()

    def release(self, context: DraftContext) -> None:
        if restore := self._restores.pop(context, None):
            restore.close()
        self._stop_reading(context)

    def forget(self) -> None:
        self.runner.cache.clear()

    def _stop_reading(self, context: DraftContext) -> None:
        """A text without its middle is of no use to a later request, so the disk does not get it."""
        if reading := self._readings.pop(context, None):
            text = reading.table.text if self._disk and context.shares and not reading.skipped else []
            self.runner.cache.release(reading.table)
            if self._disk and text:
                self._disk.save(text, reading.adopted)

    def _should_restart(self, reading: _Reading, length: int, window: int) -> bool:
        held = length - reading.skipped
        out_of_room, far_behind = held > self.runner.context, held - reading.table.length > 2 * window
        return out_of_room or far_behind or min(window, length) >= 1.5 * held

    def _readable(self, nodes: list[Node]) -> list[int]:
        return self._known([node.token for node in nodes])

    def _known(self, tokens: list[int]) -> list[int]:
        return [token if token < self._vocabulary else 0 for token in tokens]

    def _segment(self, context: DraftContext, nodes: list[Node]) -> Segment | None:
        reading, cache = self._readings[context], self.runner.cache
        table, asked = reading.table, reading.asked
        guesses = [node for node in nodes if node.parent]
        count = len(asked.tokens) + len(guesses)
        if count > MAX_GUESSES or not cache.reserve(table, len(reading.text) + count):
            return None
        unread = [] if asked.slots else reading.text[table.length :]
        first = 0 if cache.recurrent else len(asked.tokens)  # a recurrent layer keeps nothing of a tree
        asked.slots.update((node, ROOT) for node in nodes if not node.parent)
        for node, token in zip(guesses, self._readable(guesses), strict=True):
            asked.add(node, token)
        start = len(reading.text) - len(unread) + first
        return self.runner.segment(table, unread + asked.tokens[first:], asked.parents, len(nodes), start)
