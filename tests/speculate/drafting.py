"""What the drafters' tests share: a toy language to train on, and ways to watch or break a drafter."""

from dataclasses import replace

from engine.rig import bits, core_of

from forerun import LLM, SamplingParams
from forerun.speculate.drafters.model import DraftModel

GREEDY = SamplingParams(max_tokens=60, temperature=0, logprobs=2, ignore_eos=True)
SEEDED = replace(GREEDY, temperature=1.0, seed=2)
LETTERS, FIRST = 5, 70


def toy(a, b, length):
    """Each letter is the sum of the two before, so the last token alone says nothing of the next."""
    letters = [a, b]
    while len(letters) < length:
        letters.append((letters[-1] + letters[-2]) % LETTERS)
    return [FIRST + x for x in letters]


def toy_texts(length):
    """Every text of the language that is not one letter throughout."""
    return [toy(a, b, length) for a in range(LETTERS) for b in range(LETTERS) if a or b]


def record_answers(monkeypatch, proposer, read=lambda self, node: list(node.context.tokens)):
    """A list that gains the text, the path, and the best ids and logits of each node that is answered."""
    ask, answers = proposer.ask, []

    def recorded(self, nodes):
        for node, ids, values in ask(self, nodes):
            answers.append((read(self, node), node.path, ids.tolist(), values.tolist()))
            yield node, ids, values

    monkeypatch.setattr(proposer, "ask", recorded)
    return answers


def record_draft_model(monkeypatch):
    """The same, with the text as a small model reads it: four sinks, and then its window."""

    def read(self, node):
        skipped, tokens = self._readings[node.context].skipped, node.context.tokens
        return [*tokens[:4], *tokens[4 + skipped :]]

    return record_answers(monkeypatch, DraftModel, read)


def check_failing_head(folder, head, prompt, passes, caplog):
    """A head that fails after so many passes is dropped with one warning, and costs no request."""
    llm, calls = LLM(folder, threads=1, draft=head, draft_rows=1), []
    backend = core_of(llm).runner.cache.pool.observer.backend
    run = backend.run

    def failing(batch):
        calls.append(batch)
        if len(calls) > passes:
            raise MemoryError
        return run(batch)

    backend.run = failing
    params = replace(SEEDED, max_tokens=10)
    expected = bits(LLM(folder, threads=1, draft="off").generate(prompt, params))
    assert [bits(llm.generate(prompt, params)) for _ in range(2)] == [expected] * 2
    assert len(calls) == passes + 1
    assert caplog.text.count("going on without it") == 1
