"""One picture of a machine, from lists of points."""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes

# How each kind of part looks. A body is filled; the others are lines or dots.
STYLES: dict[str, dict[str, Any]] = {
    "ground": {"color": "0.6", "linewidth": 1.2, "zorder": 1},
    "trail": {"color": "C0", "linewidth": 1, "alpha": 0.45, "zorder": 2},
    "body": {"facecolor": "lightsteelblue", "edgecolor": "0.2", "zorder": 3},
    "link": {"color": "0.2", "linewidth": 4, "solid_capstyle": "round", "zorder": 4},
    "force": {"color": "C1", "linewidth": 3, "solid_capstyle": "butt", "zorder": 5},
    "mass": {"color": "C0", "linestyle": "", "marker": "o", "markersize": 14, "zorder": 6},
    "joint": {"color": "0.2", "linestyle": "", "marker": "o", "mfc": "white", "zorder": 7},
}


def parts(ax: "Axes", shapes: Iterable[tuple[str, np.ndarray]]) -> "Axes":
    """Draw each (kind, points (count, 2)) at equal scales."""
    for kind, points in shapes:
        (ax.fill if kind == "body" else ax.plot)(*points.T, **STYLES[kind])
    ax.set_aspect("equal")
    return ax
