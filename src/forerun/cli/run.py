"""`forerun run`: one prompt, or a chat."""

import gc
import sys
from collections import Counter
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from dataclasses import asdict, dataclass
from importlib import import_module
from typing import TYPE_CHECKING, Annotated

import typer

from forerun.cli.flags import Json, Model
from forerun.cli.ranks import follow_if_second
from forerun.cli.terminal import note, note_painted, write, write_json, write_painted
from forerun.errors import ContextOverflowError, ForerunError
from forerun.options import Options
from forerun.sampling.params import SamplingParams

if TYPE_CHECKING:
    from forerun.chat import Chat
    from forerun.engine import Engine
    from forerun.engine.results import Output, Piece

_Messages = list[dict[str, str]]
_PROMPT_HELP = "The prompt, or - for standard input. Default: standard input, or a chat on a terminal."
_COLOUR_OF = {
    "lookup": "green",
    "suffix": "green",
    "recycle": "yellow",
    "model": "cyan",
    "self": "blue",
    "window": "blue",
}


def run(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help=_PROMPT_HELP)] = None,
    *,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    color: Annotated[bool, typer.Option("--color", help="Colour each token by who guessed it.")] = False,
    as_json: Json = False,
    params: SamplingParams,
    options: Options,
) -> None:
    """Answer one prompt, or hold a chat."""
    if raw and system is not None:
        raise ForerunError("--system needs the chat template, which --raw turns off; leave one of them out")
    follow_if_second(model, options)
    with _uncollected():
        from forerun.chat import Chat
        from forerun.engine import Engine

        text = _read_prompt(prompt, raw)
        engine = Engine(model, options)
    if not raw and engine.chat_template is None:
        if system is not None:
            raise ForerunError(f"--system needs a chat template, and {model} has none; give --chat-template")
        note(f"{model} has no chat template, so the prompt is continued as plain text")
        raw = True
    speaker = _Speaker(engine, Chat(engine), params, as_json, color and not as_json)
    opening = [] if system is None else [_message("system", system)]
    if text is None:
        _chat(speaker, opening, raw)
    else:
        speaker.answer(text if raw else [*opening, _message("user", text)], [])


@contextmanager
def _uncollected() -> Iterator[None]:
    """What loading makes lives as long as the process, so looking for garbage in it only takes time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _read_prompt(argument: str | None, raw: bool) -> str | None:
    """None asks for a chat."""
    from forerun.load import read_text

    if argument is None and sys.stdin.isatty():
        return None
    if argument is not None and argument != "-":
        text = argument
    else:
        text = read_text(sys.stdin.buffer.read(), "standard input")
        if "\0" in text:
            raise ForerunError("standard input holds binary data; give text")
        # A file's last newline is no part of a message, but a continuation depends on it.
        text = text if raw else text.rstrip("\n")
    if not (text if raw else text.strip()):
        raise ForerunError("the prompt is empty; give it as an argument or on standard input")
    return text


@dataclass(frozen=True)
class _Speaker:
    engine: "Engine"
    chat: "Chat"
    params: SamplingParams
    as_json: bool
    color: bool

    def answer(self, prompt: str | _Messages, said: list[str]) -> None:
        """Prints the answer as it comes. `said` gathers its text, and keeps it through a Ctrl-C."""
        tokens = prompt if isinstance(prompt, str) else self.chat.encode(prompt)
        with closing(self.engine.stream(tokens, self.params)) as pieces:
            try:
                for piece in pieces:
                    if piece.text:
                        said.append(piece.text)
                        self._show(piece)
            finally:
                if said and not self.as_json and not said[-1].endswith("\n"):
                    write("\n")
        assert piece.output is not None
        if self.as_json:
            write_json(asdict(piece.output))
        if self.color:
            _legend(piece.output)
        note(self._statistics(piece.output))

    def _show(self, piece: "Piece") -> None:
        if self.color:
            write_painted(piece.text, _colour(piece.guessed_by[-1]))
        elif not self.as_json:
            write(piece.text)

    def _statistics(self, output: "Output") -> str:
        stats, count = output.stats, len(output.token_ids)
        prompt = f"prompt: {_tokens(stats.prompt_tokens)}"
        if stats.cached_tokens:
            prompt += f" ({stats.cached_tokens} cached)"
        if stats.prefill_seconds:
            prompt += f", {(stats.prompt_tokens - stats.cached_tokens) / stats.prefill_seconds:.1f} tokens/s"
        answer = f"answer: {_tokens(count)}"
        if count > 1 and stats.decode_seconds:
            answer += f", {(count - 1) / stats.decode_seconds:.1f} tokens/s"
        if output.finish_reason == "length":
            answer += ", cut at " + (
                "--max-tokens" if count == self.params.max_tokens else "the context's end"
            )
        parts = [prompt, answer]
        if self.engine.status().drafting and stats.steps > 1:
            share = f" ({stats.accepted / stats.drafted:.0%})" if stats.drafted else ""
            a_step = (count - 1) / (stats.steps - 1)  # the first token and step are the prompt's
            parts += [
                f"drafted {stats.drafted}, accepted {stats.accepted}{share}, {a_step:.2f} tokens a step",
                f"draft {stats.draft_seconds:.2f} s, target {stats.target_seconds:.2f} s",
            ]
        if stats.attention_hit_rates:
            from forerun.measure.report import hit_rates  # which imports the benchmarks' settings

            parts.append(f"attention hits: {hit_rates(stats.attention_hit_rates)}")
        elif self.engine.options.attention_speculation is not None:
            window = self.engine.options.attention_window
            parts.append(f"attention: no guesses (they begin past the prompt and {2 * window} tokens)")
        return " | ".join([*parts, f"seed: {output.seed}"])


def _colour(drafter: str | None) -> str | None:
    return None if drafter is None else _COLOUR_OF.get(drafter, "magenta")


def _legend(output: "Output") -> None:
    counts = Counter(output.guessed_by)
    parts: list[tuple[str, str | None]] = [(f"not guessed (plain): {counts.pop(None, 0)}", None)]
    for drafter, count in counts.most_common():
        parts += [(" | ", None), (f"{drafter} ({_colour(drafter)}): {count}", _colour(drafter))]
    note_painted(parts)


def _chat(speaker: _Speaker, opening: _Messages, raw: bool) -> None:
    note("Ctrl-C stops an answer, /clear forgets the conversation, and Ctrl-D leaves.")
    history = opening
    while (line := _read_line()) is not None:
        if line.strip() == "/clear":
            history = opening
        elif line.strip():
            turn = [*history, _message("user", line)]
            said: list[str] = []
            try:
                speaker.answer(line if raw else turn, said)
            except KeyboardInterrupt:
                note("interrupted")
            except ContextOverflowError as error:
                note(f"{error}, or start over with /clear")
            if said:
                history = [*turn, _message("assistant", "".join(said))]


def _read_line() -> str | None:
    """None at the end of input."""
    try:
        if sys.stdout.isatty():
            with suppress(ImportError):
                import_module("readline")  # gives `input` editing and history
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)  # `input` would put it among the answers
        return input()
    except EOFError:
        print(file=sys.stderr)
        return None


def _message(role: str, content: str) -> dict[str, str]:
    """Bytes of another encoding arrive as lone surrogates, which the chat layer would replace."""
    try:
        content.encode()
    except UnicodeEncodeError:
        raise ForerunError(f"the {role} message is not valid UTF-8; set the terminal to that") from None
    return {"role": role, "content": content}


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"
