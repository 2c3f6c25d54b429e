"""Draws decode speeds as bars: a panel for each output of `forerun bench drafting ... --peer ... --json`.

    python scripts/chart.py docs/figures/peers.svg --panel Q8_0 q8.json --panel Q4_0 q4.json \\
        --name "peer 1" llama.cpp --name "peer 2" "llama.cpp + draft model"

An arm is known by its name in the report, and a peer also by its --peer. Arms that share a label are one
engine's settings, and the fastest stands for them. It needs matplotlib.
"""

import argparse
import json
import sys
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.layout_engine import ConstrainedLayoutEngine

# There is no background, so each colour has to show on white and on black.
_INK, _DRAFTED, _PLAIN, _PEER = "#747c87", "#e8590c", "#f0a070", "#8f98a3"
_STYLE = {"font.size": 10, "text.color": _INK, "ytick.labelcolor": _INK, "svg.hashsalt": "forerun"}


class Bar(NamedTuple):
    speed: float
    colour: str


def bars_of(report: dict[str, Any], names: dict[str, str]) -> dict[str, Bar]:
    """By label: forerun's last arm, which the heading sets against the peers, comes first."""
    if report["changed_text"]:
        raise ValueError("drafting changed the text in that run")
    speeds = {x["arm"]: x["tokens_per_second"]["value"] for x in report["summaries"] if x["task"] is None}
    peers = [arm for arm in speeds if arm.startswith("peer ")]
    bars: dict[str, Bar] = {}
    for arm in [*reversed([arm for arm in speeds if arm not in peers]), *peers]:
        if arm in peers:
            label, colour = names.get(arm) or names.get(report["setting"]["arms"][arm]), _PEER
        else:
            label = names.get(arm, "forerun" if arm == "auto" else f"forerun, draft={arm}")
            colour = _PLAIN if arm == "off" else _DRAFTED
        if label is None:
            raise ValueError(f"{arm} has no label; give --name {arm!r} LABEL")
        if label not in bars or speeds[arm] > bars[label].speed:
            bars[label] = Bar(speeds[arm], colour)
    return bars


def draw(panels: dict[str, dict[str, Bar]], title: str, path: Path) -> None:
    columns = min(len(panels), 2)
    rows = -(-len(panels) // columns)
    height = 0.5 + rows * (0.6 + 0.25 * max(map(len, panels.values())))
    fastest = max(bar.speed for bars in panels.values() for bar in bars.values())
    with matplotlib.rc_context(_STYLE):
        figure = Figure((5.5 * columns, height), layout=ConstrainedLayoutEngine(h_pad=0.08))
        figure.suptitle(title, fontsize=12)
        for place, (heading, bars) in enumerate(panels.items(), 1):
            _panel(figure.add_subplot(rows, columns, place), heading, bars, fastest)
        unsigned = dict.fromkeys(("Creator", "Date", "Format", "Type"))
        figure.savefig(path, format="svg", transparent=True, metadata=unsigned)


def _panel(axes: Axes, heading: str, bars: dict[str, Bar], fastest: float) -> None:
    speeds, colours = zip(*bars.values(), strict=True)
    drawn = axes.barh(list(bars), speeds, height=0.72, color=colours)
    axes.bar_label(drawn, fmt="%.1f", padding=3)
    if peers := [bar.speed for bar in bars.values() if bar.colour == _PEER]:
        heading += f": {speeds[0] / max(peers):.2f}x the best peer"
    axes.set_title(heading, loc="left", fontsize=10, fontweight="bold")
    axes.set(xlim=(0, 1.16 * fastest), xticks=[], frame_on=False)  # one scale for all panels
    axes.tick_params(length=0)
    axes.invert_yaxis()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--panel", nargs=2, action="append", required=True, metavar=("HEADING", "FILE"))
    parser.add_argument("--name", nargs=2, action="append", default=[], metavar=("ARM", "LABEL"))
    parser.add_argument("--title", default="Decode speed, in tokens a second")
    given = parser.parse_args()
    panels = {}
    for heading, file in given.panel:
        try:
            panels[heading] = bars_of(json.loads(Path(file).read_bytes()), dict(given.name))
        except (KeyError, TypeError, json.JSONDecodeError):
            sys.exit(f"{file} holds no decode speeds from `forerun bench drafting MODEL --json`")
        except (OSError, ValueError) as error:
            sys.exit(f"{file}: {error}")
    draw(panels, given.title, given.out)


if __name__ == "__main__":
    main()
