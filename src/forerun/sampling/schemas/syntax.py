"""How a model spells values."""

from dataclasses import dataclass

from forerun.sampling.schemas.lark import escaped


@dataclass(frozen=True)
class Syntax:
    """A notation with JSON's types. The defaults are JSON's own."""

    quotes: str = '"'  # each may enclose a string, in which a backslash escapes
    marker: str = ""  # if given, it encloses strings instead, and nothing is escaped
    marker_token: int | None = None  # where the marker is a control token
    bare_keys: bool = False
    brackets: tuple[str, str] = ("{", "}")  # of an object
    colon: str = ":"
    comma: str = ","
    true: tuple[str, ...] = ("true",)
    false: tuple[str, ...] = ("false",)
    null: tuple[str, ...] = ("null",)
    # A regex for what may stand between two parts. It is bounded, or a weak model runs away in it.
    space: str = r"[ \t\r\n]{0,80}"

    def terminal(self, mark: str, before: bool = True, after: bool = True) -> str:
        """Punctuation, with the space around it."""
        return f"/{self.space * before}{escaped(mark)}{self.space * after}/"


JSON = Syntax()
PYTHON = Syntax(quotes="\"'", true=("True", "true"), false=("False", "false"), null=("None", "null"))


@dataclass(frozen=True)
class ArgumentTags:
    """Arguments that are each written as `before_key KEY after_key VALUE end`.

    The first two are Lark expressions. A string stands bare, and runs up to the end.
    """

    before_key: str
    after_key: str
    end: str | int  # a regex, or a control token
    banned: str = "<>\n"  # in a key
    padded: bool = False  # a newline before a string, and one after it, are no part of it
    # Regexes, for an end that is a closing tag and the next tag's "<". A string that matches `unsure`, with
    # such an end, goes on past it unless the call's own `markup` follows.
    unsure: str = ""
    markup: str = ""
