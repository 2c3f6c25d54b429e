"""Guesses that the text goes on as it did the last time that it ended this way."""

from forerun.speculate.drafters.base import InstantProposer
from forerun.speculate.tree import DraftContext, Node, Proposal

_LENGTHS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32)
_CHANCES = (0.18, 0.35, 0.5, 0.6, 0.7, 0.8, 0.86, 0.9, 0.93, 0.96)  # after a match of each length


def _spell(tokens: list[int] | tuple[int, ...]) -> str:
    """A character for each token, so that `str.rfind` can do the searching and no index is needed."""
    return "".join(map(chr, tokens))


class Lookup(InstantProposer):
    name = "lookup"
    trust = ((0.8, 0.4), (0.6, 0.6))

    def __init__(self) -> None:
        self._texts: dict[DraftContext, tuple[str, str]] = {}  # the text so far, and the prediction

    def propose(self, node: Node) -> Proposal | None:
        text, prediction = self._text(node.context)
        ending = text[-_LENGTHS[-1] :] + _spell(node.path)
        predicted = _longest_match(prediction, ending)
        level, token = max(predicted, _longest_match(text, ending), key=lambda found: found[0])
        if predicted[0] >= 0 and predicted[1] == token:
            node.predicted = token
        return Proposal([token], [_CHANCES[level]]) if level >= 0 else None

    def release(self, context: DraftContext) -> None:
        self._texts.pop(context, None)

    def _text(self, context: DraftContext) -> tuple[str, str]:
        if context not in self._texts:
            # The prediction is read as going on from the prompt, so that its very first tokens are found.
            lead = context.tokens[: context.prompt_length][-_LENGTHS[-1] :] if context.prediction else []
            self._texts[context] = "", _spell(lead + context.prediction)
        text, prediction = self._texts[context]
        if len(text) < len(context.tokens):
            self._texts[context] = text + _spell(context.tokens[len(text) :]), prediction
        return self._texts[context]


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
