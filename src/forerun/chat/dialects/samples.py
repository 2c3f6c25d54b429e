"""Works out a form of calls from samples: what a model writes to call known tools with known arguments."""

import re
from dataclasses import replace
from itertools import takewhile

from forerun.chat.dialects.dialect import (
    Arguments,
    CallForm,
    CallShape,
    GemmaArguments,
    JsonArguments,
    PythonArguments,
    TaggedArguments,
)
from forerun.chat.dialects.markers import (
    BLANKS,
    ID,
    NOTHING,
    TAG,
    Marker,
    atoms,
    either,
    exact,
    sometimes,
    spaced,
)

NAMES = ("probe_a", "probe_b")
ARGUMENTS = {"probe_k1": "probe_v1", "probe_k2": "probe_v2"}
_CALL = "(.*?)".join(["probe_[ab]", "probe_k1", "probe_v1", "probe_k2", "probe_v2"])
_ONE, _TWO = (re.compile(f"(.*?){'(.*?)'.join([_CALL] * n)}(.*)", re.DOTALL) for n in (1, 2))
_LONGEST = 200  # characters of markup in one place; more is not markup
# A model may leave out the id that the template gives a call.
_ID = re.compile(rf'(,\s*"\w+":\s*"{ID}"(?=\s*\}})|"\w+":\s*"{ID}",\s*|\[[A-Z_]+\]{ID})')
_ENVELOPE = re.compile(
    rf'(?s)(.*?\{{\s*(?:"\w+":\s*"(?:{ID}|function)",\s*)?)("\w+":\s*)"\n",(\s*)("\w+")(:\s*)'
)


def form_of(one: str, two: str = "") -> CallForm | None:
    """`one` is an answer that calls the first of NAMES with ARGUMENTS, and `two` one that calls both."""
    if not (single := _ONE.fullmatch(one)) or max(map(len, single.groups()[:-1])) > _LONGEST:
        return None
    before, neck, equals, between, second_equals, after = single.groups()
    if equals != second_equals or not (found := _arguments(neck, equals, between, after)):
        return None
    arguments, neck, closing = found
    if len(after := _balanced(before + neck, after.removeprefix(closing))) > _LONGEST:
        return None
    double = _TWO.fullmatch(two)
    middle = double[6].removeprefix(closing) if double and len(double[6]) <= _LONGEST else None
    form = _sections(before, middle, after, neck, arguments)
    shape = form.shapes[0]
    if isinstance(arguments, TaggedArguments) and not shape.tail:  # only the tag tells that no more follow
        form = replace(form, shapes=(replace(shape, tail=form.close),), close=NOTHING) if form.close else form
        if not form.shapes[0].tail:
            return None
    return form if form.entries else None


def shared_start(first: str, second: str) -> str:
    """In whole atoms."""
    pairs = zip(atoms(first), atoms(second), strict=False)
    return "".join(atom for atom, _ in takewhile(lambda pair: pair[0] == pair[1], pairs))


def _shared_end(first: str, second: str) -> str:
    """Of the first, in whole atoms, whatever blanks each has."""
    others = [atom for atom in atoms(second) if not atom.isspace()]
    end = ""
    for atom in reversed(atoms(first)):
        if not atom.isspace() and (not others or others.pop() != atom):
            break
        end = atom + end
    return end.lstrip()


def _arguments(neck: str, equals: str, between: str, after: str) -> tuple[Arguments, str, str] | None:
    """Their syntax, the neck without their opening, and what closes their last value and them."""
    if re.fullmatch(r'":\s*"', equals):
        start, end = re.search(r'\{\s*"\Z', neck), re.match(r'"\s*\}', after)
        return (JsonArguments(), neck[: start.start()], end[0]) if start and end else None
    if neck.endswith("(") and equals in ('="', "='") and after.startswith(equals[1] + ")"):
        return PythonArguments(), neck, after[:2]
    if neck.endswith("{") and equals.startswith(":") and TAG.fullmatch(quote := equals[1:]):
        return (GemmaArguments(quote), neck[:-1], quote + "}") if after.startswith(quote + "}") else None
    closing = shared_start(between, after).rstrip()
    opening = between[len(closing) :]
    if not (TAG.fullmatch(closing.strip()) and opening.strip() and neck.endswith(opening.lstrip())):
        return None
    flag = '"true"' if '"true"' in equals else ""  # DeepSeek says whether the value is a string
    after_key = either(spaced(equals).strip(), spaced(equals.replace('"true"', '"false"')).strip())
    markers = spaced(opening).rstrip(), after_key, spaced(closing).strip()
    own = TaggedArguments(*markers, padded=equals.endswith("\n"), string_flag=flag)
    return own, neck.removesuffix(opening.lstrip()).rstrip(), closing


def _sections(before: str, middle: str | None, after: str, neck: str, arguments: Arguments) -> CallForm:
    """From the markup before the first name, between two calls if there may be two, and after the last."""
    head, tail, separator = before, after, None
    if middle is not None:
        head = _shared_end(before, middle)
        tail = shared_start(after, middle).rstrip()
        rest = middle[len(tail) :]
        separator = rest[: len(rest) - len(_shared_end(rest, head))]
    start, end = before[: len(before) - len(head)], after[len(tail) :]
    if not before.strip() and separator and separator.strip():  # the prompt has written the first opener
        shape = CallShape(NOTHING, exact(neck), spaced(tail))
        return CallForm(shapes=(shape,), arguments=arguments, open=spaced(separator), usually_bare=True)
    if start.strip() or (separator or "").strip():
        opener, closer = re.sub(r"\[\s*\Z", "", start), re.sub(r"\A\s*\]", "", end)
        lead, foot = start[len(opener) :], end[: len(end) - len(closer)]
    else:  # each call is a section
        head, lead, foot, separator = head.lstrip(), "", "", None
        opener = tag[0] if (tag := TAG.match(head)) else ""
        closers = list(TAG.finditer(tail))
        closer = tail[closers[-1].start() :] if opener and closers else ""
        head, tail = head[len(opener) :], tail[: len(tail) - len(closer)]
    return CallForm(
        shapes=_shapes(head, neck, tail, arguments),
        arguments=arguments,
        open=spaced(opener.lstrip()),
        lead=spaced(lead),
        separator=None if separator is None else spaced(separator) + BLANKS,
        foot=spaced(foot),
        close=spaced(closer.rstrip()),
    )


def _balanced(opening: str, after: str) -> str:
    """Without the tags that end the turn, which are those that close nothing."""
    tags = list(TAG.finditer(after))[opening.count("<") + len(re.findall(r"\[[A-Z_]+\]", opening)) :]
    return after[: tags[0].start()] if tags else after


def _shapes(head: str, neck: str, tail: str, arguments: Arguments) -> tuple[CallShape, ...]:
    envelope = _ENVELOPE.fullmatch(f"{head}\n{neck}")
    if not envelope or not isinstance(arguments, JsonArguments):
        quote = '"' if head.endswith('"') and neck.startswith('"') else ""
        head, neck = head.removesuffix(quote), neck.removeprefix(quote)
        return (CallShape(_with_id(head), _with_id(neck), _with_id(tail), quote),)
    # The call is a JSON object itself, which models write in more ways than their templates do.
    brace, name, gap, key, colon = envelope.groups()
    start = _with_id(brace) + (
        NOTHING if '"function"' in brace else sometimes(spaced('"type": "function", '))
    )
    keys = either(*map(exact, (key, '"arguments"', '"parameters"'))) + spaced(colon)
    comma = spaced("," + gap)
    return (
        CallShape(start + spaced(name), comma + keys, _with_id(tail), '"'),
        CallShape(start + keys, comma + spaced(name), _with_id(tail), '"', name_last=True),
    )


def _with_id(sample: str) -> Marker:
    marker = NOTHING
    for n, piece in enumerate(_ID.split(sample)):
        marker += either(spaced(piece), NOTHING) if n % 2 else spaced(piece)
    return marker
