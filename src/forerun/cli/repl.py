"""A chat in the terminal, and the commands that start with a slash."""

import json
import os
import re
import textwrap
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from pathlib import Path
from typing import NamedTuple, cast

from prompt_toolkit.completion import PathCompleter

from forerun.chat import Chat
from forerun.chat.picture_parts import picture_parts, texts_in
from forerun.cli.chat_settings import SETTINGS, setting_name, setting_value, settings_of, with_settings
from forerun.cli.chat_state import ChatState, attachment
from forerun.cli.line_editor import LineEditor
from forerun.cli.saved_chat import load_chat, save_chat
from forerun.cli.speaker import Speaker
from forerun.cli.terminal import note
from forerun.engine.request import Extras
from forerun.engine.results import Piece
from forerun.errors import ContextOverflowError, ForerunError
from forerun.load.text import printable

# A path such as /etc/hosts is no command. A second slash makes a message of one that looks like it.
_COMMAND = re.compile(r"\s*(?P<escaped>/(?=/\w))?(?P<name>/[\w?-]*)(?:\s+(?P<rest>.*))?", re.DOTALL)
_OTHER_NAMES = {"/?": "/help", "/exit": "/bye", "/quit": "/bye"}
_KEYS = """
To send a message that looks like a command, double its slash: //tmp is full
Alt-Enter starts a new line, Tab completes a command, and Ctrl-C stops an answer."""


class _Command(NamedTuple):
    run: Callable[[str], None]
    arguments: str
    help: str


class Repl:
    """With no `chat`, each line is continued by itself, as plain text."""

    def __init__(self, model: str, speaker: Speaker, chat: Chat | None, state: ChatState) -> None:
        self._model, self._speaker, self._engine, self._chat = model, speaker, speaker.engine, chat
        self._start = self._state = state
        self._file: Path | None = None  # that was saved or loaded last
        self._over = False
        self._commands = {
            "/set": _Command(self._set, "[NAME VALUE]", "Change a setting, or show them. See /help set."),
            "/unset": _Command(self._unset, "NAME", "Put a setting back as it was at the start."),
            "/system": _Command(self._system, "[TEXT]", "Set the system message, or show it."),
            "/image": _Command(
                self._image, "[FILE]", "Add a picture to the next message. Alone: take them off."
            ),
            "/save": _Command(self._save, "FILE", "Write the conversation and its settings to a file."),
            "/load": _Command(self._load, "FILE", "Go on from a saved conversation, in place of this one."),
            "/clear": _Command(self._clear, "", "Forget the conversation, and keep the settings."),
            "/help": _Command(self._help, "[set]", "Show this list, or that of the settings."),
            "/bye": _Command(self._bye, "", "Leave, as Ctrl-D does."),
        }
        names, paths = dict.fromkeys([*SETTINGS, "system"]), PathCompleter(expanduser=True)
        following = {"/set": {**names, "parameter": names}, "/unset": names, "/save": paths, "/load": paths}
        following["/image"] = paths
        self._editor = LineEditor({name: following.get(name) for name in self._commands})

    def run(self) -> None:
        note("/help lists the commands. Ctrl-C stops an answer, and Ctrl-D leaves.")
        while not self._over and (line := self._editor.read()) is not None:
            try:
                self._take(line)
            except KeyboardInterrupt:
                note("interrupted")
            except ForerunError as error:
                note(str(error))

    def _take(self, line: str) -> None:
        found = _COMMAND.fullmatch(line)
        if found and not found["escaped"]:
            self._obey(found["name"], (found["rest"] or "").strip())
        elif line.strip():
            self._say(line.replace("/", "", 1) if found else line)

    def _obey(self, name: str, rest: str) -> None:
        command = self._commands.get(_OTHER_NAMES.get(name.lower(), name.lower()))
        if command is None:
            close = get_close_matches(name, self._commands, n=1, cutoff=0.7)
            advice = f"did you mean {close[0]}?" if close else "/help lists them."
            raise ForerunError(f"there is no command {name:.80}; {advice} To send it, double the slash.")
        if bool(rest) != bool(command.arguments) and not command.arguments.startswith("["):
            raise ForerunError(f"write it as {name} {command.arguments or 'alone'}")
        command.run(rest)

    def _say(self, text: str) -> None:
        if self._chat is None:
            self._speaker.speak(self._engine.stream(text, self._state.params), [], reasoning=False)
            return
        asked = self._state.told(text)
        while True:
            try:
                if self._answer(asked, self._chat):
                    return
                note(f"the chat has filled the context of {self._engine.context} tokens")
                shorter = self._shortened(asked, self._chat, "and answer again")
            except ContextOverflowError as error:
                note(f"the context is full: {error}, or start over with /clear")
                if not (shorter := self._shortened(asked, self._chat, "and go on")):
                    note("the message was not sent")
            if shorter is None:
                return
            asked = shorter

    def _answer(self, asked: ChatState, chat: Chat) -> bool:
        """False if the context's end cut the answer short."""
        said: list[Piece] = []
        try:
            output = self._speaker.speak(
                asked.stream(self._engine, chat), said, reasoning=bool(asked.keywords)
            )
        finally:
            self._state = asked.answered(said) or self._state
        return not self._speaker.filled_context(output)

    def _shortened(self, asked: ChatState, chat: Chat, purpose: str) -> ChatState | None:
        """Without its oldest turns, if that helps and the user agrees."""
        # Down to half, since each drop changes the prompt's start, and all of it is then computed again.
        shorter = asked.trimmed(chat, self._engine.context // 2)
        dropped = len(asked.messages) - len(shorter.messages)
        try:
            shorter.stream(self._engine, chat).close()
        except ContextOverflowError:
            return None
        question = f"Drop the oldest {_messages(dropped)} of {len(asked.messages)} {purpose}?"
        return shorter if dropped and self._editor.confirms(question) else None

    def _set(self, rest: str) -> None:
        word, value = _first_word(rest)
        if word == "parameter":  # as Ollama spells it
            word, value = _first_word(value)
        if not word:
            lines = [f"{name} {_shown(value)}" for name, value in settings_of(self._state).items()]
            note("\n".join(lines) or "every setting is at its default")
        elif word == "system":
            self._system(value)
        elif word == "nothink":
            if value:
                raise ForerunError("write it as /set nothink alone")
            self._change("thinking", False)
        else:
            name = setting_name(word)
            self._change(name, setting_value(name, value))

    def _unset(self, rest: str) -> None:
        word = rest.removeprefix("parameter ").strip()
        if word == "system":
            self._state = replace(self._state, system=None)
            note("there is no system message now")
        else:
            name = setting_name(word)
            self._change(name, settings_of(self._start).get(name))

    def _change(self, name: str, value: object) -> None:
        self._state = self._checked(with_settings(self._state, {name: value}))
        now = settings_of(self._state)
        note(f"{name} is {_shown(now[name]) if name in now else 'at its default'}")

    def _checked(self, state: ChatState) -> ChatState:
        """A token id or a grammar that the model cannot take is refused now, and not with each message."""
        if state.keywords:
            self._need_template("reasoning")
        if self._chat and any(x["role"] == "user" for _, x, _ in picture_parts(state.conversation)):
            self._chat.check_sight()
        self._engine.prepare([0], state.params, Extras())
        return state

    def _system(self, rest: str) -> None:
        self._need_template("a system message")
        if rest:
            self._state = replace(self._state, system=_unquoted(rest))
            note("the system message is set")
        else:
            note("there is no system message" if self._state.system is None else self._state.system)

    def _image(self, rest: str) -> None:
        self._need_template("a picture")
        cast(Chat, self._chat).check_sight()
        attached = [*self._state.attached, attachment(_dropped(rest))] if rest else []
        self._state = replace(self._state, attached=attached)
        note(f"the next message has {len(attached) or 'no'} picture{'s' * (len(attached) != 1)}")

    def _save(self, rest: str) -> None:
        self._need_template("saving a chat")
        path = _path(rest)
        replaces = path != self._file and os.path.isfile(path)
        if replaces and not self._editor.confirms(f"Replace {printable(str(path))}?"):
            raise ForerunError("the chat was not saved")
        save_chat(path, self._model, self._state, self._start)
        self._file = path
        note(f"saved {_messages(len(self._state.messages))} to {path}")

    def _load(self, rest: str) -> None:
        self._need_template("loading a chat")
        path = _path(rest)
        try:
            model, state = load_chat(path, replace(self._start, attached=self._state.attached))
            self._state, self._file = self._checked(state), path
        except ForerunError as error:
            raise ForerunError(f"{error}\nnothing was loaded, and this chat goes on") from error
        other = f", which was saved with {printable(model)}" if model and model != self._model else ""
        note(f"loaded {_messages(len(state.messages))} from {path}{other}")
        for message in state.messages[-2:]:
            words = ["[picture]" for _ in picture_parts([message])] + texts_in(message["content"])
            note(f"{message['role']}: {textwrap.shorten(' '.join(words)[:1000], 200, placeholder=' ...')}")

    def _clear(self, rest: str) -> None:
        self._state, self._file = replace(self._state, messages=self._start.messages, attached=()), None
        note("the conversation is cleared")

    def _help(self, rest: str) -> None:
        if rest.lstrip("/") == "set":
            note('/set temperature 0.2, /set stop END "\\nUser:", /set think, /set think low, /set nothink')
            note(textwrap.fill(f"The settings are {', '.join(SETTINGS)}.", 80))
            note("`forerun run --help` says what each does.")
        else:
            lines = [f"{f'{name} {x.arguments}':<20}{x.help}" for name, x in self._commands.items()]
            note("\n".join([*lines, _KEYS]))

    def _bye(self, rest: str) -> None:
        self._over = True

    def _need_template(self, what: str) -> None:
        if self._chat is None:
            raise ForerunError(f"{what} needs a chat template, and here each line is continued as plain text")


def _first_word(text: str) -> tuple[str, str]:
    word, rest = [*text.split(maxsplit=1), "", ""][:2]
    return word, rest


def _unquoted(text: str) -> str:
    """Without quotes around all of it, as a shell's user or Ollama's would write them."""
    for quote in ('"""', '"', "'"):
        inner = text[len(quote) : -len(quote)]
        if text == quote + inner + quote and quote not in inner:
            return inner
    return text


def _path(text: str) -> Path:
    if "\0" in text:
        raise ForerunError("a file's name cannot hold a null character")
    return Path(os.path.expanduser(_unquoted(text)))


def _dropped(text: str) -> Path:
    """A terminal writes the name of a file that is dropped on it as a shell would take it."""
    path = _path(text)
    return path if os.path.exists(path) else _path(re.sub(r"\\(.)", r"\1", text))


def _shown(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, default=dict)


def _messages(count: int) -> str:
    return "1 message" if count == 1 else f"{count} messages"
