"""Guesses that the text goes on as it did the last time that it ended this way."""

from forerun.speculate.drafters.base import InstantSource
from forerun.speculate.tree import Node, Offer, Subject

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_CHANCES = (0.18, 0.35, 0.5, 0.6, 0.7, 0.8, 0.86, 0.9, 0.93, 0.96)  # after a match of each length


def _spell(tokens: list[int] | tuple[int, ...]) -> str:
    """A character for each token, so that `str.rfind` can do the searching and no index is needed."""
    return "".join(map(chr, tokens))


class Lookup(InstantSource):
    name = "lookup"
    trust = ((0.8, 0.4), (0.6, 0.6))

    def __init__(self) -> None:
        self._texts: dict[Subject, tuple[str, str]] = {}  # the text so far, and the prediction

    def offer(self, node: Node) -> Offer | None:
        text, prediction = self._text(node.subject)
        ending = text[-_LENGTHS[-1] :] + _spell(node.path)
        predicted = _longest_match(prediction, ending)
        level, token = max(predicted, _longest_match(text, ending), key=lambda found: found[0])
        if predicted[0] >= 0 and predicted[1] == token:
            node.predicted = token
        return Offer([token], [_CHANCES[level]]) if level >= 0 else None

    def release(self, subject: Subject) -> None:
        self._texts.pop(subject, None)

    def _text(self, subject: Subject) -> tuple[str, str]:
        if subject not in self._texts:
            # The prediction is read as going on from the prompt, so that its very first tokens are found.
            lead = subject.tokens[: subject.prompt_length][-_LENGTHS[-1] :] if subject.prediction else []
            self._texts[subject] = "", _spell(lead + subject.prediction)
        text, prediction = self._texts[subject]
        if len(text) < len(subject.tokens):
            self._texts[subject] = text + _spell(subject.tokens[len(text) :]), prediction
        return self._texts[subject]


def _longest_match(text: str, ending: str) -> tuple[int, int]:
    """The longest end of `ending` that `text` goes on from, as an index in _LENGTHS, and the token after."""
    low, high, token = -1, len(_LENGTHS) - 1 if text else -1, 0
    while low < high:
        level = (low + high + 1) // 2 if low >= 1 else low + 1  # most endings match little
        length = _LENGTHS[level]
        at = text.rfind(ending[-length:], 0, -1) if length <= len(ending) else -1
        if at < 0:
            high = level - 1
        else:
            low, token = level, ord(text[at + length])
    return low, token
