"""Small wrong edits to valid documents, and the rule that whatever reads them must keep."""

import copy
import math
import tracemalloc
import warnings
from contextlib import contextmanager

from hypothesis import given, note, settings
from hypothesis import strategies as st

from forerun import ForerunError
from forerun.arguments import ArgumentError

MOST_BYTES = 64 << 20  # that Python may hold for one tiny document

INTEGERS = [-1, 0, 1, 2, 3, 16, 31, 32, 4096, 65536, 2**24, 2**31 - 1, 2**31, 2**32 - 1, 2**63 - 1, 2**64 - 1]
FLOATS = [-1.0, 0.0, 0.5, 1.0, 1.5, 1e-9, 5e-324, 1e37, 1e308, math.inf, -math.inf, math.nan]
STRINGS = ["", " ", "a", "a\nb", "\0", "\ud800", "語", "é" * 3000, "../x", "{{", "<|im_end|>", "\u2e0e", "-1"]
OTHERS = [None, True, False, 10**400, -(2**63), [], [0], [-1, 2**31], [1.5], ["a"], [[]], {}, {"a\nb": 1}]


def fuzz(share=1.0):
    """Gives the test a seeded `random`, for this share of the profile's count of cases."""
    count = max(int(settings.default.max_examples * share), 1)
    return lambda test: settings(max_examples=count)(given(random=st.randoms(use_true_random=True))(test))


@contextmanager
def answered_or_refused():
    """The block ends well or in a ForerunError of one line, with no warning and in little memory."""
    tracemalloc.start()
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("error", RuntimeWarning)
            yield
    except ArgumentError:  # no check of ours foresaw it
        raise
    except ForerunError as error:
        message = str(error)
        if not message.isprintable() or "the engine stopped" in message:
            raise AssertionError(f"not a clear refusal: {message!r:.300}") from error
    finally:
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
    assert peak < MOST_BYTES


def mutated(document, random, extras=None):
    """A copy with one to three edits. `extras` are valid entries that may be put in first, then edited."""
    document = copy.deepcopy(document)
    if extras and random.random() < 0.5:
        key = random.choice(list(extras))
        document[key] = copy.deepcopy(extras[key])
        note(f"put in {key!r}")
        if random.random() < 0.8:
            _edit(document, key, random)
    else:
        _edit(document, _any_key(document, random), random)
    while document and random.random() < 0.25:
        _edit(document, _any_key(document, random), random)
    return document


def _any_key(parent, random):
    return random.choice(list(parent)) if isinstance(parent, dict) else random.randrange(len(parent))


def _edit(parent, key, random):
    value, roll = parent[key], random.random()
    if value and isinstance(value, dict | list) and roll < 0.8:
        note(f"within {key!r}")
        return _edit(value, _any_key(value, random), random)
    roll = random.random()
    if roll < 0.1:
        del parent[key]
    elif roll < 0.15 and isinstance(parent, dict):
        parent[random.choice([*STRINGS, key + "\n", key * 300, key[1:], key.replace("0", "9")])] = value
    elif roll < 0.2:
        parent[key] = copy.deepcopy(parent[_any_key(parent, random)])
    elif roll < 0.7 and (alike := _alike(value)):
        parent[key] = copy.deepcopy(random.choice(alike))
    else:
        parent[key] = copy.deepcopy(random.choice(INTEGERS + FLOATS + STRINGS + OTHERS))
    now = parent.get(key) if isinstance(parent, dict) else parent[key : key + 1]
    note(f"{key!r:.60}: {value!r:.60} is now {now!r:.60}")
    return None


def _alike(value):
    """Wrong values of the right type, which get past the first checks."""
    match value:
        case bool():
            return [not value]
        case int():
            return [value - 1, value + 1, value * 2, value // 2, *INTEGERS]
        case float():
            return [-value, value / 2, value * 1e6, *FLOATS]
        case str():
            return [value[1:], value + value, value + "\n", *STRINGS]
        case list():
            return [value[1:], value + value, value[::-1], []]
    return []
