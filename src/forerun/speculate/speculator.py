"""The draft stage of a step, and what is learnt once the step is over."""

from collections.abc import Sequence
from math import fsum
from time import perf_counter
from typing import Protocol
from weakref import WeakKeyDictionary

from forerun.options import MAX_GUESSES, Options
from forerun.plan.batch import Logits
from forerun.plan.shapes import PAGE
from forerun.runtime.runner import MAX_SEQUENCES, Runner
from forerun.speculate.budget import Budget, StepCost
from forerun.speculate.builder import Builder, TreeShape
from forerun.speculate.drafters.base import Proposer
from forerun.speculate.late import LateDraft
from forerun.speculate.memory import DrafterMemory
from forerun.speculate.sampled_trees import Filled, SampledTrees
from forerun.speculate.tree import NO_DRAFT, ROOT, DraftContext, DraftTree, Node, flatten

_PINNED_PYTHON = 1e-4  # seconds that drafting is taken to cost where the clock must not be asked


class ScheduledRows(Protocol):
    """One sequence's part of a step."""

    @property
    def context(self) -> DraftContext | None:
        """None unless it is decoding: a first token never waits for a draft."""

    @property
    def extent(self) -> tuple[int, int, int]:
        """Positions before, rows, and rows with logits."""


class Speculator:
    def __init__(self, runner: Runner, proposers: list[Proposer], options: Options) -> None:
        self.proposers = proposers
        self.late: LateDraft | None = None
        self.memory: DrafterMemory | None = None
        self._runner = runner
        self._shape = TreeShape(
            options.draft_rows,
            options.draft_depth or MAX_GUESSES,
            options.draft_branches or MAX_GUESSES,
            options.draft_split,
        )
        self._verify = options.verify
        self._shared_budget = self._budget = Budget(runner.costs)  # the second is this step's
        self._cold_budgets: WeakKeyDictionary[DraftContext, Budget] = WeakKeyDictionary()
        self._lineup()
        self._contexts: set[DraftContext] = set()
        self._batch: list[DraftContext | None] = []
        self._cost: StepCost | None = None
        self._rows: dict[DraftContext, list[Node]] = {}  # in this step: the root, then its guesses
        self._seconds = 0.0

    def welcome(self) -> None:
        """Between steps: takes in the late draft, if it has come."""
        if self.late and (proposer := self.late.take()):
            self.proposers.append(proposer)
            self._lineup()

    def _lineup(self) -> None:
        proposers = self.proposers
        self._builder = Builder(proposers, self._shape, coupled=self._verify == "coupled")
        self._sampled = SampledTrees(proposers, self._shape) if self._verify == "specinfer" else None
        self._vouch(self._shared_budget)

    def _vouch(self, budget: Budget) -> None:
        if any(proposer.vouched for proposer in self.proposers):
            budget.vouch()

    def _budget_of(self, decoding: list[DraftContext]) -> Budget:
        """A step has one budget, so a cold sequence has its own only while it decodes alone."""
        context = decoding[0]
        if len(decoding) > 1 or not context.cold:
            return self._shared_budget
        if context not in self._cold_budgets:
            self._cold_budgets[context] = Budget(self._runner.costs)
            self._vouch(self._cold_budgets[context])
        return self._cold_budgets[context]

    @property
    def most_sequences(self) -> int:
        """Under `specinfer` a smaller tree is another text, so sequences wait rather than share rows."""
        if self._sampled:
            return min(MAX_GUESSES // self._sampled.rows, MAX_SEQUENCES)
        return MAX_SEQUENCES

    def draft(self, work: Sequence[ScheduledRows]) -> list[DraftTree]:
        """A tree for each item, with the pages for its rows reserved."""
        self.welcome()
        started = perf_counter()
        contexts = self._batch = [item.context for item in work]
        decoding = [context for context in contexts if context]
        self._track(decoding)
        self._rows, self._cost = {}, None
        if not decoding:
            return [NO_DRAFT] * len(work)
        self._budget = self._budget_of(decoding)
        load = self._runner.costs.load([item.extent for item in work])
        cost = self._cost = self._budget.step_cost(load, [context.table.length for context in decoding])
        resting = self._budget.resting and not (self._sampled or self._shape.rows)
        roots = {x: Node(x) for x in decoding if not resting or x.sampler.constraint}
        chosen = self._builder.certain(list(roots.values())) if resting else []
        if resting and not chosen:
            return [NO_DRAFT] * len(work)

        for scheduler in self._builder.schedulers:
            scheduler.begin_step(list(roots.values()), alone=len(work) == 1)
        filled: Filled = {}
        if self._sampled:
            chosen, filled = self._sampled.build(list(roots.values()))
        elif not resting:
            chosen = self._builder.build(list(roots.values()), cost)
        guesses: dict[DraftContext, list[Node]] = {context: [] for context in decoding}
        for node in chosen:
            guesses[node.context].append(node)
        trees = [self._tree(roots[x], guesses[x], filled) if x and x in roots else NO_DRAFT for x in contexts]
        self._seconds = perf_counter() - started
        return trees

    def learn(self, logits: Logits, first_rows: list[int]) -> None:
        """After the commit, while the target's logits are still there."""
        if not self._cost:
            return
        started = perf_counter()
        rows = accepted = 0
        for context, first_row in zip(self._batch, first_rows, strict=True):
            if context and (nodes := self._rows.get(context)):
                root = nodes[0]
                rows += len(nodes) - 1
                accepted += max(len(context.tokens) - root.length - 1, 0)
                self._builder.learn(root)
                for proposer in self.proposers:
                    proposer.learn(root, nodes, logits, first_row)
        seconds = self._own_seconds(perf_counter() - started) if self._rows else 0
        self._budget.settle(self._cost, len(self._contexts), rows, accepted, seconds)

    def release(self) -> None:
        """Gives back what the drafters hold for each sequence."""
        self._track([])
        self._batch, self._rows = [], {}

    def forget(self) -> None:
        """Drops the drafters' memory of past text. The costs and the calibration stay."""
        self.release()
        for proposer in self.proposers:
            proposer.forget()

    def stop(self) -> None:
        if self.late:
            self.late.stop()
        for proposer in self.proposers:
            proposer.stop()

    def _own_seconds(self, learning: float) -> float:
        schedulers, python = self._builder.schedulers, _PINNED_PYTHON
        if not self._runner.costs.pinned:
            python = self._budget.python_seconds(
                self._seconds + learning - sum(x.clocked for x in schedulers)
            )
        return python + fsum(x.charged for x in schedulers)

    def _track(self, decoding: list[DraftContext]) -> None:
        present = set(decoding)
        if present != self._contexts:
            for context in self._contexts - present:
                for proposer in self.proposers:
                    proposer.release(context)
            if self.memory and any(context.shares for context in self._contexts - present):
                self.memory.request_ended()
            self._contexts = present

    def _tree(self, root: Node, guesses: list[Node], filled: Filled) -> DraftTree:
        table, cache = root.context.table, self._runner.cache
        # Sampled guesses go all or none, by the shape's size: their own count depends on their values.
        rows = self._sampled.rows if self._sampled else len(guesses)
        if guesses and not cache.reserve(table, root.length + rows):
            guesses = [] if filled else guesses[: len(table.pages) * PAGE - root.length]
        nodes, parents = flatten(root, guesses)
        self._rows[root.context] = [root, *nodes]
        if not nodes:
            return NO_DRAFT
        tokens = [node.token for node in nodes]
        predicted = {i for i, node in enumerate(nodes) if node.parent and node.parent.predicted == node.token}
        if not filled:
            return DraftTree(tokens, parents, [self._builder.proposer_of(x) for x in nodes], {}, predicted)
        proposers = [filled[node.parent][0] for node in nodes if node.parent]
        trials = {i: filled[node][1] for i, node in enumerate([root, *nodes], ROOT) if node in filled}
        return DraftTree(tokens, parents, proposers, {} if root.context.sampler.greedy else trials, predicted)
