"""Calls in a block of thinking that is still open."""

from collections import deque

from forerun.sampling.matcher import Matcher, Session
from forerun.sampling.thinking import Tags

_CALL_ENDS = (b">", b"}", b"]")
_KEPT = 96  # tokens, which is enough for an opener and for what came before it


class OpenCall:
    """Follows calls through the grammar without holding the model to it, since they may only be quoted.

    The text may end in the block once the grammar is satisfied. So a call that is made from there is valid.
    """

    def __init__(self, session: Session, tags: Tags) -> None:
        self._session, self._tags = session, tags
        self._recent: deque[tuple[int, bytes]] = deque(maxlen=_KEPT)
        self._matcher: Matcher | None = None
        self._refused = False  # the grammar has refused something since the last call that it followed

    @property
    def may_end(self) -> bool:
        return self._matcher is not None and self._matcher.state.accepting

    def observe(self, token: int) -> None:
        data = self._tags.spelling(token)
        self._recent.append((token, data))
        tokens = [token] if self._matcher else self._opening(data)
        if tokens:
            matcher = self._matcher or Matcher(self._session)
            fits = all(matcher.advance(x, tentative=True) and not matcher.state.error for x in tokens)
            self._matcher, self._refused = matcher if fits else None, not fits

    def _opening(self, last: bytes) -> list[int]:
        """The tokens that hold an opener, if the last token completes one."""
        openers = [opener for opener in self._tags.calls if opener[-1] in last]
        text = b"".join(data for _, data in self._recent) if openers else b""
        for opener in openers:
            at = text.find(opener, max(len(text) - len(last) - len(opener) + 1, 0))
            # Right after a call that the grammar refused, this one would take that one along.
            if at >= 0 and not (self._refused and text[:at].rstrip().endswith(_CALL_ENDS)):
                tokens, end = [], len(text)
                for token, data in reversed(self._recent):
                    if end > at:
                        tokens.append(token)
                    end -= len(data)
                return tokens[::-1]
        return []
