"""ROUGE of greedy answers against references, and whether two configurations wrote the same."""

import re
import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from forerun.engine import Engine
from forerun.errors import ForerunError, missing_extra
from forerun.measure.arm import greedy
from forerun.measure.prompts import Prompt, encode_prompts, read_entries
from forerun.measure.quality.likelihood import Mean
from forerun.measure.rounds import Finding, Progress

KINDS = ("rouge1", "rouge2", "rougeL", "rougeLsum")
_BATCH = 16  # prompts at once, between reports of progress
_UNSPACED = re.compile("([\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff])")  # Thai, Lao, kana and Han


@dataclass(frozen=True)
class Example:
    prompt: Prompt
    references: list[str]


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
    sides: Mapping[str, Engine], examples: list[Example], scorer: Scorer, max_tokens: int, progress: Progress
) -> Finding:
    """A score is F1, from 0 to 1, against the reference that suits the answer best."""
    prompts = {side: encode_prompts(engine, (x.prompt for x in examples)) for side, engine in sides.items()}
    params, found, texts = greedy(max_tokens, ignore_eos=False), {}, []
    for side, engine in sides.items():
        outputs = []
        for first in range(0, len(examples), _BATCH):
            progress(f"{side}: answered {first} of {len(examples)} prompts")
            batch = prompts[side][first : first + _BATCH]
            outputs += engine.generate_many(batch, [params] * len(batch))
        answers = [
            Finding(
                line=example.prompt.line,
                text=x.text,
                finish_reason=x.finish_reason,
                scores=scorer.score(x.text, example.references),
            )
            for example, x in zip(examples, outputs, strict=True)
        ]
        means = {kind: Mean.of([answer.scores[kind] for answer in answers], block=1) for kind in KINDS}
        found[side] = Finding(scores=means, answers=answers)
        texts.append([x.text for x in outputs])
    same = sum(a == b for a, b in zip(*texts, strict=True)) if texts[1:] else None
    return Finding(prompts=len(examples), same_text=same, baseline=None).plus(**found)
