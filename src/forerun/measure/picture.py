"""The time from a picture's file to the first token about it, beside other libraries on the same cores.

Every arm starts from the picture's file, with its tower loaded and no memory of the picture. llama.cpp's
tower is the file that has `mmproj-` before the model's name. A peer first tries its settings on a narrow
strip.
"""

from contextlib import ExitStack, closing
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter
from typing import Any

from PIL import Image, ImageDraw

from forerun.chat import Chat, Conversation
from forerun.engine import Engine
from forerun.errors import ForerunError
from forerun.measure import conditions
from forerun.measure.arm import greedy
from forerun.measure.internals import keep_only
from forerun.measure.peers.libraries import PeerLibrary, TimedResult, library_setups
from forerun.measure.report import Report
from forerun.measure.rounds import Figure, Finding, Progress, Rounds, take_turns
from forerun.measure.settings import PictureSettings
from forerun.options import Options

_OURS = "forerun"
_QUESTION = "What does this picture show?"
_SIZE = 1024, 768
_STRIP = 1024, 64  # it has few tiles, so warming up and trying a peer's settings on it is quick


def run(model: str, options: Options, settings: PictureSettings, progress: Progress) -> Report:
    setups, rounds = library_setups(model, settings), Rounds(settings.rounds, progress)
    progress("loading")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(TemporaryDirectory()))
        strip = _drawn(folder / "strip.png", _STRIP)
        file = Path(settings.image).expanduser() if settings.image else _drawn(folder / "drawing.png", _SIZE)
        if not file.is_file():
            raise ForerunError(f"there is no file {file}; give --image a picture")
        engine = stack.enter_context(Engine(model, options))
        engine.wait_for_draft()
        chat = Chat(engine)
        chat.check_sight()
        assert chat.format
        text = chat.format.render(Conversation(messages=_asking(file)))
        asked = {"question": _QUESTION, "prompt": text.replace(engine.vision().placeholder, "<__media__>")}

        _first_token(engine, chat, strip)  # loads the tower
        arms: dict[str, Any] = {_OURS: partial(_first_token, engine, chat, file)}
        peers = {}
        for setup in setups:
            peer = stack.enter_context(closing(PeerLibrary("picture_libraries", setup, engine.threads)))
            progress(f"finding the best settings of {peer.name}")
            peer.settle(file=str(strip), **asked)
            peers[peer.name], arms[peer.name] = peer, partial(peer.run, file=str(file), **asked)
        turns = []
        for number in range(rounds.count):
            progress(f"round {number + 1} of {rounds.count}")
            turns.append(take_turns(arms, number))
        ran = conditions.of_model(model, engine, rounds.count)

    seconds = {name: Figure.of(turn[name].seconds for turn in turns) for name in arms}
    rows = [
        Finding(
            arm=name,
            first_token_seconds=seconds[name],
            share=seconds[_OURS].over(seconds[name]) if name in peers else None,
            prompt_tokens=turns[0][name].result["prompt_tokens"],
            first_token=repr(
                engine.tokenizer.token_bytes(turns[0][name].result["token"]).decode(errors="replace")
            ),
            setting=peers[name].setting if name in peers else None,
        )
        for name in arms
    ]
    tower = Figure.of(turn[_OURS].result["tower_seconds"] for turn in turns)
    report = Report(conditions=ran, arms=rows, tower_seconds=tower)
    report.heading(ran)
    report.table("One picture and a short question", rows, share="forerun's time, of its")
    report.table("Of forerun's time", [Finding(tower_seconds=tower)])
    return report


def _asking(file: Path) -> list[dict[str, Any]]:
    return [{"role": "user", "content": [file.read_bytes(), {"type": "text", "text": _QUESTION}]}]


def _first_token(engine: Engine, chat: Chat, file: Path) -> TimedResult:
    keep_only(engine, [0], 0)
    with engine.paused() as core:
        if core.scheduler.pictures:
            core.scheduler.pictures.forget()
    started = perf_counter()
    prompt, params, _ = chat.ask(_asking(file), greedy(1), None, {}).request
    output = engine.generate(prompt, params)
    seconds, stats = perf_counter() - started, output.stats
    assert stats.pictures_encoded == 1
    found = {"prompt_tokens": stats.prompt_tokens, "token": output.token_ids[0]}
    return TimedResult(seconds, found | {"tower_seconds": stats.picture_seconds})


def _drawn(file: Path, size: tuple[int, int]) -> Path:
    """A red disc beside a blue square."""
    image, (width, height) = Image.new("RGB", size, "white"), size
    pen, side = ImageDraw.Draw(image), height // 3
    pen.ellipse((width // 8, side, width // 8 + side, 2 * side), "red")
    pen.rectangle((width // 2, side, width // 2 + side, 2 * side), "blue")
    image.save(file)
    return file
