"""Runs `forerun run --color`, and saves its answer and legend as a picture of a terminal.

python scripts/picture.py docs/figures/tokens.svg MODEL PROMPT [flags of forerun run]
"""

import argparse
import io
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

from rich.console import Console
from rich.terminal_theme import TerminalTheme
from rich.text import Text

_COLUMNS = 92
_LEGEND = "not guessed"  # how its line of standard error begins
_THEME = TerminalTheme(
    (22, 27, 34),
    (230, 237, 243),
    [
        (72, 79, 88),
        (255, 123, 114),
        (86, 211, 100),
        (240, 193, 75),
        (121, 160, 255),
        (219, 150, 255),
        (86, 205, 240),
        (230, 237, 243),
    ],
)
# rich's own frame fetches a font. Each run of text carries its length, so any monospaced font lines up.
_FRAME = """<svg viewBox="0 0 {width} {height}" xmlns="http://www.w3.org/2000/svg">
<style>
.{unique_id}-matrix {{
  font-family: ui-monospace, Menlo, Consolas, "DejaVu Sans Mono", monospace;
  font-size: {char_height}px;
}}
{styles}
</style>
<defs>{lines}</defs>
{chrome}
<g transform="translate({terminal_x}, {terminal_y})" class="{unique_id}-matrix">{matrix}</g>
</svg>
"""


def picture(arguments: list[str], answer: str, legend: str) -> str:
    console = Console(record=True, width=_COLUMNS, file=io.StringIO())
    shown = [os.path.basename(x) if os.path.exists(x) else x for x in arguments]
    console.print(Text(f"$ forerun {shlex.join(shown)}\n", "bold"))
    console.print(Text.from_ansi(answer.rstrip()))
    # Standard error was a pipe, so the legend only names its colours.
    keys = Text(f"\n{legend}")
    for key in re.finditer(r"(?<=\| )[^|]+ \((\w+)\): \d+", keys.plain):
        keys.stylize(key[1], *key.span())
    console.print(keys)
    return console.export_svg(title="", theme=_THEME, code_format=_FRAME, unique_id="t")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("run", nargs=argparse.REMAINDER, help="the arguments of forerun run")
    given = parser.parse_args()
    arguments = ["run", *given.run, "--color"]
    run = subprocess.run([sys.executable, "-m", "forerun", *arguments], capture_output=True, encoding="utf-8")
    print(run.stderr, end="", file=sys.stderr)
    legends = [line for line in run.stderr.splitlines() if line.startswith(_LEGEND)]
    if run.returncode or len(legends) != 1:
        sys.exit("forerun run gave no coloured answer, so nothing was saved")
    given.out.write_text(picture(arguments, run.stdout, legends[0]), encoding="utf-8")


if __name__ == "__main__":
    main()
