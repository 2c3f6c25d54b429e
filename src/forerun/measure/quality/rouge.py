"""ROUGE of greedy answers against references, and whether two configurations wrote the same."""

import re
import unicodedata
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError, missing_extra
from forerun.llm import LLM
from forerun.measure.arm import greedy
from forerun.measure.prompts import Prompt, read_entries
from forerun.measure.quality.likelihood import Mean

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_BATCH = 16  # prompts at once, between reports of progress
_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Han


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    references: list[str]


@dataclass(frozen=True)
class Answer:
    line: int
    text: str
    finish_reason: str
    scores: dict[str, float]  # F1, from 0 to 1, against the reference that suits it best


@dataclass(frozen=True)
class Answers:
    scores: dict[str, Mean]
    answers: list[Answer]


@dataclass(frozen=True)
class Rouge:
    prompts: int
    same_text: int | None  # prompts to which both sides gave the same answer
    candidate: Answers
    baseline: Answers | None = None


def read_examples(name: str) -> list[Example]:
    examples = []
    for prompt, entry in read_entries(name):
        given = entry.get("references", entry.get("reference"))
        if entry.get("turns") and "references" not in entry and isinstance(given, list) and given:
            given = given[0]  # MT-Bench has one for each turn, and only the first turn is asked
        references: list[Any] = given if isinstance(given, list) else [given]
        if not references or not all(isinstance(text, str) and text.strip() for text in references):
            where = f"line {prompt.line} of {name}"
            raise ForerunError(f'{where} has no reference; give "reference": "text", or a list of texts')
        examples.append(Example(prompt, references))
    return examples


class Scorer:
    def __init__(self) -> None:
        try:
            from rouge_score import rouge_scorer, tokenizers
        except ImportError as error:
            raise missing_extra("ROUGE", "rouge-score", "eval") from error
        self._english = tokenizers.DefaultTokenizer(use_stemmer=True)
        self._scorer = rouge_scorer.RougeScorer(KINDS, tokenizer=self)

    def tokenize(self, text: str) -> list[str]:
        """The package's own rule for ASCII words. It would drop all other letters, and score Greek as 0."""
        # Symbols go first, or the fold would spell a trade mark sign as letters of the word before it.
        folded = _fold(_without_symbols(unicodedata.normalize("NFC", text)))
        words = _UNSPACED.sub(r" \1 ", _without_symbols(folded)).split()
        return [x for word in words for x in (self._english.tokenize(word) if word.isascii() else [word])]

    def score(self, text: str, references: list[str]) -> dict[str, float]:
        return {kind: float(x.fmeasure) for kind, x in self._scorer.score_multi(references, text).items()}


def _without_symbols(text: str) -> str:
    return "".join(x if unicodedata.category(x)[0] in "LMN" else " " for x in text)


def _fold(text: str) -> str:
    """One spelling for a letter's cases, widths and ligatures. Folding the case can decompose it again."""
    return unicodedata.normalize("NFKC", unicodedata.normalize("NFKC", text).casefold())


def measure_rouge(
    sides: Mapping[str, LLM],
    examples: list[Example],
    scorer: Scorer,
    max_tokens: int,
    progress: Callable[[str], None],
) -> Rouge:
    prompts = {side: [example.prompt.encode(llm) for example in examples] for side, llm in sides.items()}
    params, results = greedy(max_tokens, ignore_eos=False), []
    for side, llm in sides.items():
        outputs = []
        for first in range(0, len(examples), _BATCH):
            progress(f"{side}: answered {first} of {len(examples)} prompts")
            outputs += llm.generate_many(prompts[side][first : first + _BATCH], params)
        answers = [
            Answer(example.prompt.line, x.text, x.finish_reason, scorer.score(x.text, example.references))
            for example, x in zip(examples, outputs, strict=True)
        ]
        means = {kind: Mean.of([answer.scores[kind] for answer in answers], block=1) for kind in KINDS}
        results.append(Answers(means, answers))
    same = None
    if len(results) > 1:
        same = sum(a.text == b.text for a, b in zip(results[0].answers, results[1].answers, strict=True))
    return Rouge(len(examples), same, *results)
