"""Latency against throughput, with a line for each endpoint and a point for each load."""

import textwrap
from collections.abc import Sequence
from itertools import product
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.text import Annotation
from matplotlib.transforms import Bbox

from pdspec.bench.report import Figures

_PANELS = {
    "tpot_p50_ms": "median time per token (ms)",
    "ttft_p50_ms": "median time to first token (ms)",
}
_NAME_COLUMNS = 45  # of the legend, which has two names abreast
_LEGEND_LINE_INCHES = 0.25
_MARKER_PIXELS = 5  # from its centre
# Where a label may go, the nearest first: points up or down from its marker, and to which side.
_PLACES = list(product((7, -7, 18, -18, 29, -29), (1, -1)))


def draw(runs: Sequence[Figures]) -> Figure:
    endpoints = list(dict.fromkeys(run["endpoint"] for run in runs))
    names = [textwrap.fill(endpoint, _NAME_COLUMNS).replace("$", r"\$") for endpoint in endpoints]
    legend_lines = sum(name.count("\n") + 1 for name in names)
    figure = Figure((10, 4 + _LEGEND_LINE_INCHES * legend_lines / 2), layout="constrained")
    for axes, (latency, title) in zip(figure.subplots(1, 2), _PANELS.items(), strict=True):
        measured = [run for run in runs if run[latency] is not None]
        lines = [_draw_line(axes, measured, endpoint, latency) for endpoint in endpoints]
        axes.set(xlabel="output tokens a second", ylabel=title)
        axes.set_xlim(_limits([run["output_tok_s"] for run in measured], room=0.25))
        axes.set_ylim(_limits([run[latency] for run in measured], room=0.1))
        axes.grid(alpha=0.3)
    figure.legend(lines, names, loc="outside lower center", ncols=2, frameon=False)

    figure.draw_without_rendering()  # fixes the axes' sizes, on which the labels' places depend
    figure.set_layout_engine("none")
    for axes in figure.axes:
        _place_labels(axes)
    return figure


def _draw_line(axes: Axes, runs: Sequence[Figures], endpoint: str, latency: str) -> Line2D:
    own = [run for run in runs if run["endpoint"] == endpoint]
    (line,) = axes.plot([run["output_tok_s"] for run in own], [run[latency] for run in own], "o-")
    style: dict[str, Any] = {"size": 8, "color": line.get_color(), "verticalalignment": "center", "in_layout": False}
    for run in own:
        axes.annotate(run["load"], (run["output_tok_s"], run[latency]), (0, 0), textcoords="offset points", **style)
    return line


def _limits(values: Sequence[float], room: float) -> tuple[float, float]:
    """From just under 0, so that a marker there is whole, to the largest value and `room` for its label."""
    largest = max(values, default=0) or 1
    return -0.05 * largest, (1 + room) * largest


def _place_labels(axes: Axes) -> None:
    """Each takes the nearest place inside the axes that covers the fewest markers and earlier labels."""
    labels = [text for text in axes.texts if isinstance(text, Annotation)]
    centres = [axes.transData.transform(label.xy) for label in labels]
    taken = [Bbox([centre, centre]).padded(_MARKER_PIXELS) for centre in centres]
    for label in labels:
        faults = {}
        for place in _PLACES:
            box = _move(label, *place)
            is_inside = axes.bbox.contains(*box.min) and axes.bbox.contains(*box.max)
            faults[place] = (not is_inside, box.count_overlaps(taken))
        taken.append(_move(label, *min(faults, key=faults.__getitem__)))


def _move(label: Annotation, rise: int, side: int) -> Bbox:
    label.set_position((5 * side, rise))
    label.set_horizontalalignment("left" if side > 0 else "right")
    return label.get_window_extent()
