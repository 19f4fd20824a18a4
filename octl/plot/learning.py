"""Learning curves."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from octl.plot.axes import axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def returns(
    samples: np.ndarray, values: np.ndarray, ax: "Axes | None" = None, label: str | None = None
) -> "Axes":
    """Each episode's return as a dot, under their mean over a twenty-fifth of the run."""
    ax = axes(ax)
    samples, values = samples[np.isfinite(values)], values[np.isfinite(values)]
    if not values.size and not ax.has_data():
        ax.set_title("No episode finished, so there are no returns")
    width = max(len(values) // 25, 1)
    middles, means = (_moving_mean(a, width) for a in (samples, values))
    (line,) = ax.plot(middles, means, label=label and plain(label), zorder=3)
    shown = slice(None, None, len(values) // 2000 + 1)
    faint = 0.15 if width > 1 else 1
    ax.plot(samples[shown], values[shown], ".", color=line.get_color(), alpha=faint, markersize=4)
    ax.set(xlabel="samples", ylabel="return of an episode")
    return _with_legend(ax, label)


def growth(
    x: np.ndarray,
    values: np.ndarray,
    names: tuple[str, str],
    ax: "Axes | None",
    label: str | None = None,
) -> "Axes":
    """Sizes, on a scale that shows exponential growth or decay as a line."""
    ax = axes(ax)
    ax.plot(x, values, ".-", label=label and plain(label))
    ax.set(xlabel=names[0], ylabel=names[1])
    ax.set_yscale("log" if (values > 0).any() else "linear")
    return _with_legend(ax, label)


def curve(
    x: np.ndarray,
    y: np.ndarray,
    ax: "Axes",
    label: str | None = None,
    band: tuple[np.ndarray, np.ndarray] | None = None,
) -> "Axes":
    """A line, within a shaded `band` if there is one."""
    (line,) = ax.plot(x, y, label=label and plain(label))
    if band is not None:
        ax.fill_between(x, *band, color=line.get_color(), alpha=0.2, linewidth=0)
    return _with_legend(ax, label)


def guide(x: np.ndarray, y: np.ndarray, ax: "Axes", label: str) -> "Axes":
    """A dashed line to read the curves against."""
    ax.plot(x, y, "--", color="0.3", linewidth=1, label=plain(label))
    return _with_legend(ax, label)


def sizes(curves: Mapping[str, np.ndarray], ax: "Axes | None" = None) -> "Axes":
    """Sizes against the state's number, on a scale that shows both zero and orders of magnitude."""
    ax = axes(ax)
    for label, values in curves.items():
        ax.plot(values, ".-" if len(values) <= 100 else "-", label=label)
    top = max(values[np.isfinite(values)].max(initial=0) for values in curves.values())
    ax.set_yscale("symlog", linthresh=10 ** np.floor(np.log10(top or 1) - 2))
    ax.set(xlabel="state", ylabel="size", ylim=(0, 1.5 * top or 1))
    ax.xaxis.get_major_locator().set_params(integer=True)  # type: ignore[call-arg]
    return _with_legend(ax, "all")


def losses(
    samples: np.ndarray, quartiles: np.ndarray, epsilon: float, ax: "Axes | None", label: str | None
) -> "Axes":
    """A median loss between its quartiles, on a scale that is linear below `epsilon`."""
    ax = curve(samples, quartiles[1], axes(ax), label, (quartiles[0], quartiles[2]))
    ax.axhline(epsilon, linestyle="--", color="0.3", linewidth=1)
    ax.set_yscale("symlog", linthresh=epsilon)
    ax.set(xscale="log", xlabel="samples", ylabel="loss against the optimum")
    return ax


def _moving_mean(values: np.ndarray, width: int) -> np.ndarray:
    totals = np.cumsum(np.concatenate([[0.0], values]))
    return (totals[width:] - totals[:-width]) / width


def _with_legend(ax: "Axes", label: str | None) -> "Axes":
    if label:
        ax.legend()
    return ax
