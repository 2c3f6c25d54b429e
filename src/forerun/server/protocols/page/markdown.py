"""Markdown as a tree of elements for the page to build. No HTML is ever written, or parsed.

An element is `{"tag", "children"}` and perhaps some attributes. A leaf is `{"text"}`, with `at` if it is
known where the text stands in the source, so that the page can colour it by its tokens.
"""

import re
from collections.abc import Iterator, Sequence
from functools import cache
from itertools import accumulate
from typing import TYPE_CHECKING

from forerun.server.parsing import Json

if TYPE_CHECKING:
    from markdown_it import MarkdownIt
    from markdown_it.rules_inline import StateInline
    from markdown_it.token import Token

_DEEPEST = 24  # elements within each other; deeper ones give their text to their parent
_MOST_LEVELS = 32  # of blocks within each other, at which the parser drops all that follows
_MOST_CELLS = 50_000  # short rows are filled up, so a small text could make millions
_LINK = re.compile(r"https?://|mailto:", re.IGNORECASE)
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n|\Z)")
_OPERAND = re.compile(r"[0-9A-Za-z)\]]\*")
_BAR = re.compile(r"(?<!\\)\|")
_ASTRAL = re.compile("[\U00010000-\U0010ffff]")

_Spelled = tuple[Json, str]  # a leaf, and how the source spells it


@cache
def _parser(*without: str) -> "MarkdownIt":
    from markdown_it import MarkdownIt  # most servers never show the page
    from markdown_it.rules_inline import emphasis

    def emphasis_but_no_product(state: "StateInline", silent: bool) -> bool:
        """A star after an operand opens nothing, or 2*3*4 would read as 234."""
        first, multiplies = len(state.delimiters), state.pos and _OPERAND.match(state.src, state.pos - 1)
        found = emphasis.tokenize(state, silent)
        for delimiter in state.delimiters[first:] if multiplies else ():
            delimiter.open = False
        return found

    # A picture stays a link. Without references, no block depends on another, and no line is hidden.
    unwanted = ["image", "reference", "text_join", *without]
    parser = MarkdownIt("js-default", {"html": False, "maxNesting": _MOST_LEVELS}).disable(unwanted)
    parser.inline.ruler.at("emphasis", emphasis_but_no_product)
    parser.validateLink = lambda url: bool(_LINK.match(url))  # type: ignore[method-assign]
    return parser


def _parse(text: str) -> list["Token"]:
    """Without the rules that would make too much of this text, or lose some of it."""
    lines = _LINE.findall(text)
    without = ["table"] if len(lines) * max(line.count("|") for line in lines) > _MOST_CELLS else []
    tokens = _parser(*without).parse(text)
    if any(token.level + 1 >= _MOST_LEVELS for token in tokens):
        tokens = _parser(*without, "list", "blockquote").parse(text)
    _restore_cells(tokens, lines)
    return tokens


def _restore_cells(tokens: list["Token"], lines: list[str]) -> None:
    """The parser cuts a row to its header's width. What it cut goes at the end of the row's last cell."""
    width = 0
    for i, token in enumerate(tokens):
        width = 0 if token.type == "tr_open" else width + (token.type == "td_open")
        if token.type == "tr_close" and width:
            cell = tokens[i - 2]
            assert cell.map
            assert cell.children is not None
            row = lines[cell.map[0]].lstrip("> \t").removeprefix("|")
            if rest := "".join(_BAR.split(row, width)[width:]).rstrip("| \t\r\n"):
                cell.children.append(cell.copy(type="text", content=f" |{rest}", children=None))


def blocks(text: str) -> list[Json]:
    """The outermost elements, each with the `from` at which its first line starts."""
    source = _wide(text)
    starts = [0, *accumulate(map(len, _LINE.findall(source)))]
    found: list[Json] = []
    parents = [found]
    leaves: dict[tuple[int, int], list[_Spelled]] = {}  # by their lines, which a row's cells share
    for token in _parse(text):
        first, last = token.map or (0, 0)
        count = len(found)
        for part in token.children or [token]:
            leaves.setdefault((first + (token.type == "fence"), last), []).extend(_add(part, parents))
        if len(found) > count:
            found[-1]["from"] = starts[first]
    for (first, last), spelled in leaves.items():
        if spelled:
            _locate(spelled, source, starts[first], starts[last])
    return found


def _add(token: "Token", parents: list[list[Json]]) -> Iterator[_Spelled]:
    """Puts it in the innermost open element, and gives the leaves that it brought."""
    siblings = parents[-1]
    if token.hidden:  # a tight list's paragraph
        return
    if token.nesting < 0:
        parents.pop()
    elif token.nesting > 0 and len(parents) > _DEEPEST:
        parents.append(siblings)
    elif token.nesting > 0:
        parents.append([])
        siblings.append({"tag": token.tag, **token.attrs, "children": parents[-1]})
    elif token.type in ("fence", "code_block"):
        lines = [{"text": line} for line in re.split("(\n)", token.content.removesuffix("\n")) if line]
        siblings.append({"tag": "pre", "language": token.info.strip(), "children": lines})
        yield from ((line, line["text"]) for line in lines if line["text"] != "\n")
    elif token.type == "code_inline":
        siblings.append({"tag": "code", "children": [leaf := {"text": token.content}]})
        yield leaf, token.content
    elif token.tag:  # a line break or a rule
        siblings.append({"tag": token.tag, "children": []})
    elif token.content:
        siblings.append(leaf := {"text": token.content})
        yield leaf, token.markup if token.type == "text_special" else token.content


def _locate(leaves: Sequence[_Spelled], source: str, start: int, stop: int) -> None:
    """The parser keeps no columns, so a leaf gets a place where its earliest and latest possible agree."""
    spellings = [_wide(spelling) for _, spelling in leaves]
    earliest, cursor = [], start
    for spelling in spellings:
        if (at := source.find(spelling, cursor, stop)) < 0:
            return
        earliest.append(at)
        cursor = at + len(spelling)
    for (leaf, _), spelling, at in zip(leaves[::-1], spellings[::-1], earliest[::-1], strict=True):
        stop = source.rfind(spelling, start, stop)
        if stop == at and spelling.endswith(text := _wide(leaf["text"])):  # as an escape does
            leaf["at"] = at + len(spelling) - len(text)


def _wide(text: str) -> str:
    """With a character twice where JavaScript counts two, so that offsets are the page's."""
    return _ASTRAL.sub(r"\g<0>\g<0>", text)
