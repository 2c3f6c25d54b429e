"""Reads what is typed in a chat. The history of lines stays in memory."""

import sys
from collections.abc import Iterable, Mapping
from typing import Any

from prompt_toolkit import PromptSession
from prompt_toolkit.application import get_app
from prompt_toolkit.completion import CompleteEvent, Completion, NestedCompleter, WordCompleter
from prompt_toolkit.document import Document
from prompt_toolkit.filters import Condition
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output.vt100 import Vt100_Output
from prompt_toolkit.shortcuts import CompleteStyle
from prompt_toolkit.utils import get_term_environment_variable, is_dumb_terminal


class LineEditor:
    """`completions` maps each first word to what may follow it, as `NestedCompleter` takes that."""

    def __init__(self, completions: Mapping[str, Any]) -> None:
        self._session: PromptSession[str] | None = None
        if sys.stdout.isatty() and not is_dumb_terminal():
            output = Vt100_Output.from_pty(sys.stdout, get_term_environment_variable())
            output.enable_cpr = False  # only menus need the cursor's place, and not every terminal reports it
            self._session = PromptSession(
                [
                    ("bg:ansidefault", "> ")
                ],  # with no style the space is skipped, and a script may wait for it
                completer=_CommandCompleter.from_nested_dict(completions),
                complete_style=CompleteStyle.READLINE_LIKE,
                key_bindings=_keys(),
                enable_suspend=True,
                output=output,
            )

    def read(self) -> str | None:
        """A message, which has several lines if they were pasted. None at the end of input."""
        try:
            return self._session.prompt() if self._session else _plain("> ")
        except EOFError:
            return None

    def confirms(self, question: str) -> bool:
        try:
            return _plain(f"{question} [y/N] ").strip().lower() in ("y", "yes")
        except EOFError:
            return False


class _CommandCompleter(NestedCompleter):
    """Takes a command's slash as a part of its name."""

    def get_completions(self, document: Document, complete_event: CompleteEvent) -> Iterable[Completion]:
        if " " in document.text_before_cursor.lstrip():
            return super().get_completions(document, complete_event)
        return WordCompleter(list(self.options), WORD=True).get_completions(document, complete_event)


def _plain(prompt: str) -> str:
    print(prompt, end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
    try:
        return input()
    except EOFError:
        print(file=sys.stderr)
        raise


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("escape", "enter")
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    @keys.add("tab", filter=Condition(lambda: not get_app().current_buffer.text.startswith("/")))
    def _(event: KeyPressEvent) -> None:
        event.current_buffer.insert_text("\t")

    @keys.add("c-c")
    def _(event: KeyPressEvent) -> None:
        """Clears what has been typed, and leaves only from an empty line."""
        if event.current_buffer.text:
            event.current_buffer.reset(append_to_history=True)
        else:
            event.app.exit(exception=KeyboardInterrupt)

    return keys
