"""What all figures share: the canvas, the colours, and users' text shown as it was typed."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Any
from unicodedata import east_asian_width

from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure

# Okabe and Ito's colours first: readers with any colour vision can tell them apart.
PALETTE = ["#e69f00", "#0072b2", "#009e73", "#cc79a7", "#d55e00", "#56b4e9", "#f0e442"]
# Each of these is as far from all before it as a colour can be that shows on a grey scan.
PALETTE += ["#7700bb", "#555500", "#991133", "#00ee44", "#88eedd", "#ffaa99", "#889922"]
PALETTE += ["#9988ff", "#ff2244", "#774422", "#226644", "#dd00ff", "#eebbff", "#997733"]
PALETTE += ["#885588", "#dd0077", "#1144aa", "#008800", "#aacc88", "#ffcc99"]
INK = "#1f2933"
FAINT = "#9aa5b1"
DPI = 130


def colour(index: int) -> str:
    return PALETTE[index % len(PALETTE)]


def rgb(index: int) -> tuple[int, ...]:
    return tuple(bytes.fromhex(colour(index)[1:]))


def new_figure(width: float, height: float, **options: Any) -> Figure:
    """A figure of this many inches that pyplot does not know of, so nothing has to close it."""
    figure = Figure(figsize=(width, height), dpi=DPI, facecolor="white", **options)
    FigureCanvasAgg(figure)
    return figure


def text_width(text: str) -> int:
    """The width of a text in letters. A Chinese, Japanese or Korean character is two wide."""
    return sum(2 if east_asian_width(character) in ("W", "F") else 1 for character in text)


def clip(text: str, most: int = 32) -> str:
    """Text on one line, at most `most` letters wide. The middle goes, because ids often differ only at the end."""
    text = " ".join(text.split())
    widths = [text_width(character) for character in text]
    if sum(widths) <= most:
        return text
    head = sum(width <= most // 2 for width in accumulate(widths))
    tail = sum(width < most - most // 2 for width in accumulate(reversed(widths)))
    return f"{text[:head]}…{text[len(text) - tail :]}"


def add_legend(owner: Figure | Axes, handles: Sequence[Artist], labels: Sequence[str], **options: Any) -> None:
    if not handles:
        return
    # Labels are set afterwards: a legend would drop `_name` and typeset `$name$`.
    legend = owner.legend(handles, ["x"] * len(handles), edgecolor="none", framealpha=0.85, fontsize=9, **options)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        text.set(text=label, parse_math=False)
