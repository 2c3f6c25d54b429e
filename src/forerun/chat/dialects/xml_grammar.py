"""The grammar of the parameters in Qwen's XML calls."""

import json
import re
from typing import Any

from forerun.sampling.grammar import MAX_GRAMMAR
from forerun.sampling.schemas.lark import ANY, escaped, json_rule, literal, without
from forerun.sampling.schemas.reading import (
    TOO_LARGE,
    Schema,
    Unenforceable,
    branches,
    kind_of,
    kinds,
    members,
    moved,
)

END = "</parameter>"
NAME = re.compile(r"[^<>\n]*")
_ANY_ORDER = 8  # parameters; the parser's states double with each
_DATE, _TIME = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])", r"([01][0-9]|2[0-3])(:[0-5][0-9]){2}"
_TIME += r"(\.[0-9]{1,9})?(Z|[+-]([01][0-9]|2[0-3]):[0-5][0-9])"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": "[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}",
    "email": r"[A-Za-z0-9_+-]+(\.[A-Za-z0-9_+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)+",
}
_OBJECT_WORDS = {"anyOf", "oneOf", "allOf", "not", "if", "enum", "const", "patternProperties"}
_OBJECT_WORDS |= {"minProperties", "maxProperties", "dependentRequired", "dependentSchemas", "propertyNames"}


def parameter_rules(rule: str, schema: Schema) -> str:
    """Each parameter runs from after its tag's "<" to after the next tag's."""
    top = members(schema)
    if words := sorted(_OBJECT_WORDS & set(top)):
        raise Unenforceable(f"this model's calls cannot enforce {words[0]} across parameters")
    extra = top.get("additionalProperties", True)
    values = top["properties"] | {key: extra for key in top["required"] if key not in top["properties"]}
    values = {key: value for key, value in values.items() if value is not False}
    rules: list[str] = []
    steps, size = [], 0
    for n, (key, value) in enumerate(values.items()):
        if not key or not NAME.fullmatch(key):
            raise Unenforceable(f"this model's calls cannot spell the parameter {key!r:.80}")
        own = _value_rules(f"{rule}_{n}", value, schema)
        if (size := size + sum(map(len, own))) > MAX_GRAMMAR:  # each may repeat the schema's definitions
            raise Unenforceable(TOO_LARGE)
        rules += own
        steps.append(f"{literal(f'parameter={key}>')} {rule}_{n}")
    others = ""
    if extra is not False:
        known = f" & ~/{'|'.join(map(escaped, values))}/" if values else ""
        rules += _value_rules(f"{rule}_other", extra, schema)
        rules.append(f'{rule.upper()}_KEY: "parameter=" (/[^<>\\n]{{1,128}}/{known}) ">"')
        others = f"({rule.upper()}_KEY {rule}_other)*"
    needed = [key in top["required"] for key in values]
    if not 1 < len(steps) <= _ANY_ORDER:
        ordered = " ".join(step if need else f"({step})?" for step, need in zip(steps, needed, strict=True))
        return "\n".join([f"{rule}: {f'{ordered} {others}'.strip() or literal('')}", *rules])
    # A bit for each parameter that has been written.
    done = "true"
    for n in (n for n, need in enumerate(needed) if need):
        done = f"and(bit_set({n}), {done})"
    choices = [f"{step} {rule}_set::set_bit({n}) %if bit_clear({n})" for n, step in enumerate(steps)]
    rules.append(f'{rule}_set::_ : "" %if {done} | {" | ".join(choices)}')
    return "\n".join([f"{rule}: {rule}_set::0x0 {others}", *rules])


def _value_rules(rule: str, schema: Any, root: Schema) -> list[str]:
    """From the newline after a parameter's tag to the "<" that follows its closing tag."""
    allowed, end = kinds(schema, root), literal(f"\n{END}\n<")
    choices = [_text_terminal(branch) for branch in branches(schema, root) if "string" in kinds(branch, root)]
    if None in choices:
        return [f"{rule}[lazy]: /\\n{ANY}{escaped(END)}\\n</"]
    texts = [choice for choice in choices if choice]
    rules = [f'{rule}_text[lazy]: "\\n" ({" | ".join(texts)}) {end}'] if texts else []
    ways = [f"{rule}_text"] if texts else []
    if others := allowed - {"string"}:
        if others <= {"null", "boolean"}:
            spellings = " | ".join(map(literal, _constants(schema, root)))
            rules.append(f'{rule}_word[lazy]: "\\n" ({spellings}) {end}')
            ways.append(f"{rule}_word")
        else:
            if texts:  # a string must not come as JSON too, or its quotes would be read as part of it
                schema = {"allOf": [schema, {"type": sorted(others)}]}
            rules.append(f"{rule}_json: {json_rule(_standing_alone(schema, root))}")
            ways.append(f'"\\n" {rule}_json {end}')
    if not ways:
        raise Unenforceable("a parameter allows no value")
    return [f"{rule}: {' | '.join(ways)}", *rules]


def _constants(schema: Any, root: Schema) -> list[str]:
    """The spellings of true, false and null that the schema allows."""
    found = []
    for branch in branches(schema, root):
        listed = [branch["const"]] if "const" in branch else branch.get("enum", [True, False, None])
        for value in (True, False, None):
            if kind_of(value) in kinds(branch, root) and any(item is value for item in listed):
                found += [json.dumps(value), str(value)]
    return found


def _text_terminal(branch: Schema) -> str | None:
    """None for any string."""
    if "const" in branch or "enum" in branch:
        listed = [branch["const"]] if "const" in branch else branch["enum"]
        return " | ".join(literal(item) for item in listed if isinstance(item, str))
    if words := sorted({"allOf", "not", "if"} & set(branch)):
        raise Unenforceable(f"this model's calls cannot enforce {words[0]} on a string")
    limits = []
    if "minLength" in branch or "maxLength" in branch:
        limits.append(f"/(?s:.{{{branch.get('minLength', 0):d},{branch.get('maxLength', '')}}})/")
    if "format" in branch:
        if branch["format"] not in _FORMATS:
            raise Unenforceable(f"this model's calls cannot enforce the format {branch['format']!r:.80}")
        limits.append(f"/{_FORMATS[branch['format']]}/")
    if "pattern" in branch:
        limits.append(_searched(branch["pattern"]))
    return f"({' & '.join([*limits, without(END)])})" if limits else None


def _searched(pattern: str) -> str:
    """A schema's pattern may match anywhere, and its classes are ASCII. A terminal matches the whole."""
    ascii_classes = {"d": "[0-9]", "w": "[0-9A-Za-z_]", "/": r"\/", "\n": r"\n"}
    before = "" if pattern.startswith("^") else ANY
    after = "" if pattern.endswith("$") and not pattern.endswith("\\$") else ANY
    inner = pattern[0 if before else 1 : None if after else -1]
    inner = re.sub(
        r"(?s)\\(.)|([/\n])", lambda found: ascii_classes.get(found[1] or found[2], found[0]), inner
    )
    return f"/{before}({inner}){after}/"


def _standing_alone(schema: Any, root: Schema) -> Schema:
    if '"$ref"' not in json.dumps(schema):
        return dict(schema)
    return {**moved(schema, "/$defs/tool"), "$defs": {"tool": moved(root, "/$defs/tool")}}
