"""Sets of starts, and ellipses over them."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from octl.plot.axes import axes, plain

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_INSIDE, _OUTSIDE, _CURVE = "#7fb8dd", "#ececec", "#c2410c"


def starts(
    points: np.ndarray, inside: np.ndarray, names: Sequence[str], label: str, ax: "Axes | None"
) -> "Axes":
    """Points (..., 2) or (..., 1), coloured by `inside`, (...): as cells if they are a lattice."""
    from matplotlib.colors import ListedColormap

    ax = axes(ax)
    x, y = points[..., 0], points[..., 1] if len(names) > 1 else np.zeros(inside.shape)
    if inside.ndim == 2 and min(inside.shape) > 1 and np.ptp(y):
        colours = ListedColormap([_OUTSIDE, _INSIDE])
        ax.pcolormesh(x, y, inside, cmap=colours, vmin=0, vmax=1, shading="nearest")
        ax.plot([], [], "s", color=_INSIDE, label=plain(label))
    else:
        ax.plot(x[~inside], y[~inside], "x", color="0.7", markersize=4)
        ax.plot(x[inside], y[inside], "o", color=_INSIDE, markersize=4, label=plain(label))
    ax.set(xlabel=plain(names[0]), ylabel=plain(names[1]) if len(names) > 1 else "")
    _legend(ax)
    return ax


def ellipse(
    centre: np.ndarray,
    matrix: np.ndarray,
    level: float,
    names: Sequence[str],
    label: str,
    ax: "Axes | None",
) -> "Axes":
    """The curve (p − centre)ᵀ matrix (p − centre) = level."""
    ax, curve = axes(ax), np.empty((0, 2))
    if 0 < level < np.inf:
        turn = np.linspace(0, 2 * np.pi, 200)
        sizes, directions = np.linalg.eigh(matrix)
        circle = np.column_stack([np.cos(turn), np.sin(turn)])
        curve = centre + circle * np.sqrt(level / sizes) @ directions.T
    else:
        label += ": everywhere" if level > 0 else ": empty"
    ax.plot(*curve.T, color=_CURVE, label=plain(label))
    ax.set(xlabel=plain(names[0]), ylabel=plain(names[1]))
    _legend(ax)
    return ax


def _legend(ax: "Axes") -> None:
    ax.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=2, frameon=False, fontsize="small")
