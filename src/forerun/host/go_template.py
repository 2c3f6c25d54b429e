"""Ollama's chat templates, which are written for Go's text/template, as Jinja.

The template is never shown tools or calls, so the chat layer describes those as it does for any model.
"""

import json
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import count
from typing import Any

_STRING = r'"(?:\\.|[^"\\\n])*"|`[^`]*`'
_ACTION = re.compile(rf'\{{\{{(-\s)?(?:/\*.*?\*/|((?:{_STRING}|[^"`{{}}])*?))(\s-)?\}}\}}', re.DOTALL)
_TOKEN = re.compile(rf"{_STRING}|\)[.\w]*|:=|[$.\w-]+|\S")
_PATH = re.compile(r"(\$\w*)?((?:\.\w+)*|\.)")
_BLANKS = " \t\r\n"
_LONGEST = 1 << 16  # characters
_FUNCTIONS: dict[str, Any] = {  # each takes its arguments as Jinja, and gives Jinja
    "ne": "{} != {}".format,
    "lt": "{} < {}".format,
    "le": "{} <= {}".format,
    "gt": "{} > {}".format,
    "ge": "{} >= {}".format,
    "eq": lambda first, *others: f"{first} in [{', '.join(others)}]",
    "and": lambda *all: " and ".join(all),
    "or": lambda *all: " or ".join(all),
    "not": lambda value: f"not {value}",
    "len": lambda value: f"{value}|length",
    "slice": lambda value, start="", end="": f"{value}[{start}:{end}]",
    "index": lambda value, *keys: value + "".join(f"[{key}]" for key in keys),
    "printf": lambda form, *values: f"{form}|replace('%v', '%s')|format({', '.join(values)})",
    "json": lambda value: f"{value}|tojson(separators=(',', ':'))",
    "currentDate": lambda *ignored: "strftime_now('%Y-%m-%d')",
}

# Ollama joins neighbours of one role, and gives all system messages as one text too.
_MESSAGES = (
    "{% set v = namespace(all=[], System='', Prompt='', Response='') %}"
    "{% for x in messages %}"
    "{% set joins = v.all and v.all[-1].Role == x.role != 'tool' %}"
    "{% set text = v.all[-1].Content ~ '\\n\\n' ~ x.content if joins else x.content %}"
    "{% set own = {'Role': x.role, 'Content': text, 'ToolCalls': [], 'Thinking': THOUGHT} %}"
    "{% set v.all = (v.all[:-1] if joins else v.all) + [own] %}"
    "{% endfor %}"
    "{% set system = messages|selectattr('role', 'eq', 'system')|map(attribute='content')|join('\\n\\n') %}"
)
_THINKING = (
    "'Think': enable_thinking is true, 'IsThinkSet': enable_thinking is boolean, "
    "'ThinkLevel': reasoning_effort|default('')"
)
_WHOLE = "{{ page({'Messages': v.all, 'System': system, 'Response': '', 'Tools': [], FLAGS}) }}"
# A template that does not know of messages is run once for each exchange.
_EXCHANGE = "{'System': v.System, 'Prompt': v.Prompt, 'Response': v.Response, FLAGS}"
_BY_EXCHANGE = (
    "{% for x in v.all %}"
    "{% if (x.Role == 'system' and v.Prompt) or (x.Role in ['system', 'user'] and v.Response) %}"
    f"{{{{ page({_EXCHANGE}) }}}}"
    "{% set v.System = '' %}{% set v.Prompt = '' %}{% set v.Response = '' %}"
    "{% endif %}"
    "{% if x.Role == 'system' %}{% set v.System = x.Content %}"
    "{% elif x.Role == 'user' %}{% set v.Prompt = x.Content %}"
    "{% elif x.Role == 'assistant' %}{% set v.Response = x.Content %}{% endif %}"
    "{% endfor %}"
    f"{{{{ last_page({_EXCHANGE}) }}}}"
)
_WITH_BOS = "{{ '' if prompt.startswith(added_bos) else added_bos }}{{ prompt }}"

_Part = str | list[str]  # text, or an action's tokens


def as_jinja(source: str) -> str | None:
    """None if it is malformed, or defines templates of its own. An unknown function fails when reached."""
    try:
        parts = list(_parts(source))
        messages, thinks = (any(_uses(part, x) for part in parts) for x in ("Messages", r"(Is)?Think\w*"))
        if not messages and not any(_uses(part, "Response") for part in parts):
            parts.append([".Response"])
        macros = _Translator().macro("page", parts)
        if not messages:  # the last exchange ends with its response
            end = next(n for n, part in enumerate(parts) if _uses(part, "Response"))
            macros += _Translator().macro("last_page", parts[: end + 1], cut=True)
    except (ValueError, TypeError, LookupError, RecursionError):
        return None
    # Reasoning is named only where it is used, since a model's abilities are told from its template's words.
    opening = _MESSAGES.replace("THOUGHT", "x.reasoning_content|default('')" if thinks else "''")
    body = (_WHOLE if messages else _BY_EXCHANGE).replace("FLAGS", _THINKING * thinks)
    return f"{opening}{macros}{{% set prompt %}}{body}{{% endset %}}{_WITH_BOS}"


def _parts(source: str) -> Iterator[_Part]:
    if len(source) > _LONGEST:
        raise ValueError("too long")
    start, trims = 0, False
    while (opening := source.find("{{", start)) >= 0:
        if not (action := _ACTION.match(source, opening)):
            raise ValueError("an action is not closed")
        text = source[start:opening].lstrip(_BLANKS * trims)
        yield text.rstrip(_BLANKS * bool(action[1]))
        if action[2] is not None:
            yield _TOKEN.findall(action[2])
        start, trims = action.end(), bool(action[3])
    yield source[start:].lstrip(_BLANKS * trims)


def _uses(part: _Part, name: str) -> bool:
    return isinstance(part, list) and any(re.match(rf"[$.\w]*\.{name}\b", token) for token in part)


def _literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass
class _GoBlock:
    kind: str  # Jinja's word for it
    dot: str
    variables: dict[str, str] = field(default_factory=dict)


class _Translator:
    """Each variable becomes a member of one namespace, since Jinja's own cannot be set from within a loop."""

    def __init__(self) -> None:
        self._blocks = [_GoBlock("macro", "root", {"$": "root"})]
        self._numbers = count()

    def macro(self, name: str, parts: list[_Part], cut: bool = False) -> str:
        body = [self._action(x[:]) if isinstance(x, list) else f"{{{{ {_literal(x)} }}}}" for x in parts if x]
        if not self._blocks or (len(self._blocks) > 1 and not cut):
            raise ValueError("its blocks and ends do not pair")
        ends = (f"{{% end{block.kind} %}}" for block in reversed(self._blocks))
        return "".join([f"{{% macro {name}(root) %}}", *body, *ends])

    def _action(self, tokens: list[str]) -> str:
        match tokens:
            case ["end"]:
                return f"{{% end{self._blocks.pop().kind} %}}"
            case ["break" | "continue" as word] if any(x.kind == "for" for x in self._blocks):
                return f"{{% {word} %}}"
            case ["else", *rest] if rest[:1] in ([], ["if"]):
                self._blocks[-1] = _GoBlock(self._blocks[-1].kind, self._blocks[-2].dot)
                return f"{{% elif {self._pipeline(rest[1:])} %}}" if rest else "{% else %}"
            case ["if" | "with" | "range" as word, *rest]:
                return self._opened(word, rest)
            case [name, ":=", *rest]:
                value = self._pipeline(rest)
                return self._declared(name, value)
            case [name, "=", *rest]:
                return f"{{% set {self._variable(name)} = {self._pipeline(rest)} %}}"
            case ["define" | "template" | "block" | "else" | "end" | "break" | "continue", *_]:
                raise ValueError("not followed")
        return f"{{{{ {self._pipeline(tokens)} }}}}"

    def _opened(self, word: str, tokens: list[str]) -> str:
        split = tokens.index(":=") + 1 if ":=" in tokens else 0
        names, value = tokens[:split:2], self._pipeline(tokens[split:])
        own = f"dot{next(self._numbers)}"
        self._blocks.append(_GoBlock("for" if word == "range" else "if", own))
        if word == "if":
            self._blocks[-1].dot = self._blocks[-2].dot
        declared = "".join(map(self._declared, reversed(names), (own, "loop.index0")))
        if word == "range":
            return f"{{% for {own} in {value} %}}{declared}"
        return f"{{% set {own} = {value} %}}{declared}{{% if {own} %}}"

    def _declared(self, name: str, value: str) -> str:
        self._blocks[-1].variables[name] = member = f"v.n{next(self._numbers)}"
        return f"{{% set {member} = {value} %}}"

    def _variable(self, name: str) -> str:
        return [block.variables[name] for block in self._blocks if name in block.variables][-1]

    def _pipeline(self, tokens: list[str], inner: bool = False) -> str:
        """Takes its tokens from the list: all of them, or those before a closing parenthesis."""
        piped: list[str] = []
        while True:
            named = re.fullmatch(r"(?!(true|false|nil)$)[A-Za-z_]\w*", tokens[0])
            function, arguments = named and tokens.pop(0), []
            while tokens and tokens[0][0] not in "|)":
                arguments.append(self._operand(tokens))
            if function:
                refusal = _literal(f"it calls Go's {function}, which forerun lacks")
                known = _FUNCTIONS.get(function)
                piped = [f"({known(*arguments, *piped)})" if known else f"raise_exception({refusal})"]
            elif len(piped := piped + arguments) != 1:
                raise ValueError("arguments with no function")
            if tokens[:1] != ["|"]:
                if bool(tokens) != inner:
                    raise ValueError("parentheses that do not pair")
                return piped[0]
            del tokens[0]

    def _operand(self, tokens: list[str]) -> str:
        token = tokens.pop(0)
        if token[0] in '"`' and len(token) > 1:
            return _literal(json.loads(token, strict=False) if token[0] == '"' else token[1:-1])
        if re.fullmatch(r"-?[0-9]+|true|false|nil", token):
            return f"({token.replace('nil', 'none')})"
        if token[0].isalpha():  # a function of no arguments
            return self._pipeline([token])
        subject = self._blocks[-1].dot
        if token == "(":
            subject, token = self._pipeline(tokens, inner=True), tokens.pop(0)[1:]
        if not (path := _PATH.fullmatch(token)):
            raise ValueError("no operand")
        subject = self._variable(path[1]) if path[1] else subject
        return subject + "".join(f"[{_literal(name)}]" for name in path[2].split(".") if name)
