"""Runs a grammar over a vocabulary of single bytes and one control token."""

import random

import numpy as np
from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

CONTROL, END = 256, 257


class _Bytes:
    tokens = (*(bytes([n]) for n in range(256)), b"<control>", b"<end>")
    eos_token_id, bos_token_id, special_token_ids = END, None, (CONTROL, END)

    def __call__(self, text):
        return list(text if isinstance(text, bytes) else text.encode())


_TOKENIZER = LLTokenizer(TokenizerWrapper(_Bytes()))
# Punctuation is drawn often, so that a random text ends, and tries each way on.
_WEIGHTS = np.array([40 if chr(n) in '",}]' else 0.02 if n > 126 else 1 for n in range(256)] + [40, 1000])


def check(lark):
    """As `lark_fault`, but in this process."""
    matcher = LLMatcher(_TOKENIZER, lark, log_level=0, limits=LLParserLimits(verbose_errors=False))
    if not matcher.is_error():
        matcher.compute_bitmask()
    return matcher.get_error()


class Language:
    """The texts of a rule `it`. In them, a NUL stands for the control token."""

    def __init__(self, rules):
        self._start = LLMatcher(_TOKENIZER, f"start: it\n{rules}", log_level=0)
        assert not self._start.is_error(), self._start.get_error()

    def __contains__(self, text):
        matcher, tokens = self._start.deep_copy(), [byte or CONTROL for byte in text.encode()]
        return matcher.try_consume_tokens(tokens) == len(tokens) and matcher.is_accepting()

    def sample(self, seed, most=2000):
        """A random text, or None if it runs on. It fails at a dead end."""
        matcher, text, draw = self._start.deep_copy(), bytearray(), random.Random(seed)
        while len(text) < most:
            allowed = np.flatnonzero(np.frombuffer(matcher.compute_logit_bias(), np.uint8)[: END + 1])
            assert not matcher.is_error(), f"a dead end after {bytes(text)}: {matcher.get_error()[:200]}"
            [token] = draw.choices(allowed, _WEIGHTS[allowed])
            if token == END:
                assert matcher.is_accepting(), f"a dead end after {bytes(text)}"
                return text.decode()
            matcher.consume_token(int(token))
            text.append(token % 256)
        return None
