"""Curves as inline SVG, drawn without pyplot so that no display or global figure is involved."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Literal

import numpy as np
from numpy.typing import NDArray

Floats = NDArray[np.float64]

_BUCKETS = 600  # about one for each pixel across a chart
_STYLE = {
    "svg.fonttype": "none",  # text stays text: smaller, faster, and in the page's font
    "font.size": 9,
    "axes.edgecolor": "#cbd5e1",
    "axes.labelcolor": "#64748b",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "grid.color": "#eef2f6",
    "xtick.color": "#64748b",
    "ytick.color": "#64748b",
    "xtick.major.size": 0,
    "ytick.major.size": 0,
    "ytick.minor.size": 0,
    "xtick.major.pad": 6,
}


@dataclass(frozen=True)
class Curve:
    steps: Floats
    values: Floats
    color: str
    style: Literal["line", "faint", "points", "marks"] = "line"  # marks are crosses on the step axis


def downsample(steps: Floats, values: Floats, buckets: int = _BUCKETS) -> tuple[Floats, Floats]:
    """The finite points, thinned to both ends and each bucket's lowest and highest, so that spikes survive."""
    finite = np.isfinite(values)
    steps, values = steps[finite], values[finite]
    if len(values) <= 2 * buckets:
        return steps, values
    edges = np.linspace(0, len(values), buckets + 1).astype(int)
    kept = {0, len(values) - 1}
    for start, stop in pairwise(edges):
        kept |= {start + values[start:stop].argmin(), start + values[start:stop].argmax()}
    order = sorted(kept)
    return steps[order], values[order]


def draw_chart(name: str, curves: Sequence[Curve], *, wide: bool, from_zero: bool) -> str | None:
    """An `<svg>` element whose ids start with `name`, or None with nothing to draw. It holds no text of a user's."""
    thinned = [(curve, *downsample(curve.steps, curve.values)) for curve in curves if curve.style != "marks"]
    thinned = [(curve, steps, values) for curve, steps, values in thinned if len(steps)]
    if not thinned:
        return None

    from matplotlib import style
    from matplotlib.figure import Figure
    from matplotlib.ticker import FuncFormatter, MaxNLocator

    width, height = (10.6, 3.6) if wide else (3.3, 2.5)  # inches
    with style.context(["default", _STYLE | {"svg.hashsalt": name}]):
        figure = Figure(figsize=(width, height))
        axes = figure.add_axes((0.62 / width, 0.45 / height, 1 - 0.8 / width, 1 - 0.55 / height))
        for curve, steps, values in thinned:
            dotted = len(steps) == 1 or (curve.style == "points" and len(steps) <= 60)
            axes.plot(
                steps,
                values,
                color=curve.color,
                alpha=0.5 if curve.style == "faint" else 1.0,
                linewidth=1.6 if curve.style == "points" else 1.1,
                linestyle="--" if curve.style == "points" else "-",
                marker="o" if dotted else "",
                markersize=5,
                markerfacecolor="white" if curve.style == "points" else curve.color,
                zorder=3 if curve.style == "points" else 2,
            )
        for index, curve in enumerate(curves):
            if curve.style == "marks" and len(curve.steps):
                _, apart = np.unique(np.round(curve.steps / max(curve.steps.max(), 1) * _BUCKETS), return_index=True)
                (crosses,) = axes.plot(
                    curve.steps[apart], curve.values[apart], "x", transform=axes.get_xaxis_transform()
                )
                crosses.set(color=curve.color, markersize=6, clip_on=False, zorder=4, gid=f"skipped-{index}")

        # One wild value would flatten the rest of a loss or a norm, unless the scale is logarithmic.
        drawn = np.concatenate([values for _, _, values in thinned])
        if not from_zero and drawn.min() > 0 and drawn.max() > 100 * drawn.min():
            axes.set_yscale("log")
            axes.minorticks_off()
        else:
            if from_zero:
                axes.set_ylim(0, 1.08 * drawn.max() or 1)
            axes.yaxis.set_major_locator(MaxNLocator(6 if wide else 5, steps=[1, 2, 2.5, 5, 10]))
        first, last = axes.get_xlim()
        if last - first < 2:
            axes.set_xlim(first - 1, last + 1)
        axes.xaxis.set_major_locator(MaxNLocator(10 if wide else 5, integer=True, steps=[1, 2, 5, 10]))
        for axis in (axes.xaxis, axes.yaxis):
            axis.set_major_formatter(FuncFormatter(lambda value, _: _tick(value)))
        axes.set_xlabel("step")
        output = io.StringIO()
        figure.savefig(output, format="svg", metadata=dict.fromkeys(("Creator", "Date", "Format", "Type")))
    svg = output.getvalue()
    # Several charts share a page, where ids must be unique and namespaces are implied.
    svg = re.sub(r' xmlns(:\w+)?="[^"]*"', "", svg[svg.index("<svg") :])
    return re.sub(r'( id="|href="#|url\(#)', rf"\g<1>{name}-", svg)


def _tick(value: float) -> str:
    if 0 < abs(value) < 0.01 or abs(value) >= 1e9:
        return re.sub(r"\.?0*e\+?(-?)0*", r"e\1", f"{value:.2e}")
    for size, suffix in ((1e6, "M"), (1e3, "k")):
        if abs(value) >= size * (10 if suffix == "k" else 1):
            return f"{value / size:.6g}{suffix}"
    return f"{value:,.6g}"
