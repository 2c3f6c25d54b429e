"""`forerun run`: one prompt, or a chat."""

from pathlib import Path
from typing import Annotated

import typer

from forerun.cli.flags import Json, Model
from forerun.cli.ranks import follow_if_second
from forerun.cli.startup import uncollected
from forerun.cli.terminal import note
from forerun.errors import ForerunError
from forerun.host.entry import ModelEntry
from forerun.options import Options
from forerun.sampling.params import SamplingParams

_PROMPT_HELP = "The prompt, or - for standard input. Default: standard input, or a chat on a terminal."
_DASH_HELP = "After a prompt, - adds the text on standard input to it."
_FILE_HELP = "Add this file's text to the prompt. Repeatable."
_IMAGE_HELP = "Show the model this picture, before the prompt or a chat's first message. Repeatable."
_THINK_HELP = "Turn reasoning on or off. It then goes to standard error. Default: as the model does."
_BUDGET_HELP = "Most tokens of reasoning."


def run(
    model: Model,
    prompt: Annotated[str | None, typer.Argument(metavar="[PROMPT]", help=_PROMPT_HELP)] = None,
    dash: Annotated[str | None, typer.Argument(metavar="[-]", help=_DASH_HELP)] = None,
    *,
    files: Annotated[list[Path] | None, typer.Option("--file", metavar="FILE", help=_FILE_HELP)] = None,
    images: Annotated[list[Path] | None, typer.Option("--image", metavar="FILE", help=_IMAGE_HELP)] = None,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="A system message.")] = None,
    think: Annotated[bool | None, typer.Option("--think/--no-think", help=_THINK_HELP)] = None,
    thinking_budget: Annotated[int | None, typer.Option(metavar="N", min=0, help=_BUDGET_HELP)] = None,
    raw: Annotated[bool, typer.Option("--raw", help="Continue the text, with no chat template.")] = False,
    color: Annotated[bool, typer.Option("--color", help="Colour each token by who guessed it.")] = False,
    as_json: Json = False,
    params: SamplingParams,
    options: Options,
    entry: ModelEntry,
) -> None:
    """Answer one prompt, or hold a chat."""
    if dash not in (None, "-") or prompt == dash == "-":
        raise typer.BadParameter(f"{dash!r:.80} is one argument too many; put the whole prompt in quotes")
    templated = {
        "--system": system,
        "--think": think,
        "--thinking-budget": thinking_budget,
        "--image": images or None,
    }
    needy = next((flag for flag, value in templated.items() if value is not None), None)
    if raw and needy:
        raise ForerunError(f"{needy} needs the chat template, which --raw turns off; leave one of them out")
    follow_if_second(model, options)
    with uncollected():
        from forerun.chat import Chat
        from forerun.cli.chat_state import ChatState, attachment
        from forerun.cli.prompt_text import PromptText
        from forerun.cli.speaker import Speaker
        from forerun.engine import Engine

        attached = [attachment(path) for path in images or ()]
        source = PromptText(prompt, files or [], dash is not None)
        text = source.read(raw)
        engine = Engine(model, options)
    if not raw and engine.chat_template is None:
        if needy:
            raise ForerunError(
                f"{needy} needs a chat template, and {entry.name} has none; give --chat-template"
            )
        note(f"{entry.name} has no chat template, so the prompt is continued as plain text")
        raw = True
    if raw and (entry.system or entry.messages):
        note(f"with no chat template, the system prompt and messages of {entry.name} are not used")
    state = ChatState(
        system=entry.system if system is None else system,
        messages=entry.messages,
        params=params,
        thinking=think,
        thinking_budget=thinking_budget,
        attached=attached,
    )
    speaker, chat = Speaker(engine, as_json, color and not as_json), None if raw else Chat(engine)
    if chat and attached:
        chat.check_sight()
    if text is None:
        from forerun.cli.repl import Repl

        Repl(entry.name, speaker, chat, state).run()
        return
    pieces = state.told(text).stream(engine, chat) if chat else engine.stream(text, params)
    speaker.speak(pieces, [], reasoning=bool(state.keywords))
    source.warn_if_unread()  # a slow command before the pipe may have written only now
