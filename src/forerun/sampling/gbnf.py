"""llama.cpp's grammar format, GBNF, as llguidance's Lark."""

import re
from collections.abc import Iterator

from llguidance.gbnf_to_lark import ASTNode, GbnfToLarkError, GrammarParser, RegexNode, RuleRefNode

from forerun.errors import GrammarError

_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|x([0-9A-Fa-f]{2})|.)")


def to_lark(text: str) -> str:
    """A rule that never recurs becomes one lexeme, which is fast. If that is the root, it is also exact.

    llguidance's own converter is not used past its parser: it keeps the root out of that, lets names collide,
    drops the zeros of an escape, and has a dot that stops at newlines.
    """
    try:
        rules = GrammarParser().parse(_ESCAPE.sub(_plain, text))
    except GbnfToLarkError as error:
        raise GrammarError(f"the grammar is not valid GBNF: {error}") from error
    except IndexError as error:
        raise GrammarError("the grammar is not valid GBNF: it ends inside an escape") from error
    if "root" not in rules:
        raise GrammarError("the grammar has no rule named root; GBNF starts there")
    regular: dict[str, bool] = {}

    def visit(name: str) -> bool:
        if name not in rules:
            raise GrammarError(f"the grammar uses the rule {name}, and does not define it")
        if name not in regular:
            rule, number, found = rules[name], len(regular), True
            regular[name] = False  # as it is for a rule that leads back here
            rule.alternatives, rule.comment = rule.alternatives.simplify(), ""
            for node in _below(rule):
                if isinstance(node, RuleRefNode):
                    found &= visit(node.name)
                    node.target = rules[node.name]
                elif isinstance(node, RegexNode):
                    node.rx = "(?s:.)" if node.rx == "." else re.sub(r"&|~|(?<=-)-(?=\])", _hex, node.rx)
            regular[name], rule.name = found, f"{'R' if found else 'r'}{number}"
        return regular[name]

    visit("root")
    return "\n".join([f"start: {rules['root'].name}", *(str(rules[name]) for name in regular)])


def _below(node: ASTNode) -> Iterator[ASTNode]:
    for child in node.children():
        yield child
        yield from _below(child)


def _hex(found: re.Match[str]) -> str:
    """Doubled in a class, these are operators to the regex library."""
    return f"\\x{ord(found[0]):02x}"


def _plain(escape: re.Match[str]) -> str:
    if not (digits := escape[1] or escape[2] or escape[3]):
        return escape[0]
    code = int(digits, 16)
    if code > 0x10FFFF or 0xD800 <= code <= 0xDFFF:
        raise GrammarError(f"the grammar is not valid GBNF: {escape[0]} is no character")
    return f"\\x{code:02x}" if code < 0x80 else chr(code)
