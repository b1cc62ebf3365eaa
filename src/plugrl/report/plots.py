"""Figures as SVG. They hold numbers and fixed words; names go in the page's own text."""

import contextlib
import io
from collections.abc import Iterator

import matplotlib.style
import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import EngFormatter, MaxNLocator, PercentFormatter

from plugrl.report.curves import Curve, band_of

_BINS = 40
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.edgecolor": "#8a919c",
    "axes.grid": True,
    "axes.axisbelow": True,
    "axes.formatter.useoffset": False,
    "grid.color": "#e8eaee",
}


def colour(index: int) -> str:
    """Ten strong colours, and then their pale twins."""
    return matplotlib.colors.to_hex(matplotlib.colormaps["tab20"](index % 10 * 2 + index // 10 % 2))


@contextlib.contextmanager
def _axes(svg: io.BytesIO, is_wide: bool = False) -> Iterator[Axes]:
    # From the defaults, since a user's own style may need LaTeX or a dark page.
    with matplotlib.style.context(["default", _STYLE]):
        figure = Figure((10.4, 3.6) if is_wide else (3.4, 2.3), layout="constrained")
        yield figure.subplots()
        figure.savefig(svg, format="svg", metadata={"Date": None})


def learning_plot(settings: dict[int, list[Curve]], is_wide: bool, is_share: bool) -> bytes:
    """Draw the runs of each setting in the colour of its number."""
    with _axes(svg := io.BytesIO(), is_wide) as axes:
        for number, curves in settings.items():
            shade, is_alone = colour(number), len(curves) == 1
            for curve in curves:
                marker = "o" if len(curve.steps) == 1 else ""
                width, alpha = (1.8, 1) if is_alone else (0.6, 0.5)
                axes.plot(*curve, color=shade, linewidth=width, alpha=alpha, marker=marker)
            if not is_alone:
                band = band_of(curves)
                axes.fill_between(band.steps, band.low, band.high, color=shade, alpha=0.18, lw=0)
                axes.plot(*band.mean, color=shade, linewidth=1.8)
        axes.set_xlabel("Env steps")
        axes.set_xlim(left=0)
        axes.xaxis.set_major_formatter(EngFormatter(sep=""))
        if is_share:
            axes.yaxis.set_major_formatter(PercentFormatter(1))
    return svg.getvalue()


def histograms(returns: list[np.ndarray], numbers: list[int]) -> list[bytes]:
    """One for each run, in the colour of its number, on the same bins and axes."""
    edges = _edges(returns)
    shares = [np.histogram(values, edges)[0] / len(values) for values in returns]
    plots = []
    for share, number in zip(shares, numbers, strict=True):
        with _axes(svg := io.BytesIO(), is_wide=len(returns) == 1) as axes:
            axes.stairs(share, edges, fill=True, color=colour(number))
            axes.set(xlabel="Return", ylabel="Episodes", ylim=(0, np.max(shares) * 1.05))
            axes.xaxis.set_major_locator(MaxNLocator(5))
            axes.yaxis.set_major_formatter(PercentFormatter(1))
        plots.append(svg.getvalue())
    return plots


def _edges(returns: list[np.ndarray]) -> np.ndarray:
    low, high = min(x.min() for x in returns), max(x.max() for x in returns)
    if max(-low, high) < 2**50 and all((x == x.round()).all() for x in returns):
        # Bins that held unequal counts of whole numbers would show peaks that are not there.
        width = np.ceil((high - low + 1) / _BINS)
        return np.arange(low - 0.5, high + width, width)
    if np.isclose(low, high, rtol=1e-9, atol=1e-12):
        reach = max(abs(low) * 1e-3, 0.5)
        return np.linspace(low - reach, high + reach, _BINS)
    return np.linspace(low, high, _BINS + 1)
