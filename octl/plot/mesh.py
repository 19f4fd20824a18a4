"""A mesh and its errors."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from octl.plot.axes import axes

if TYPE_CHECKING:
    from matplotlib.axes import Axes

_MOST_LABELS = 40


def errors(
    breaks: np.ndarray,
    degrees: np.ndarray,
    parts: Mapping[str, np.ndarray],
    tol: float,
    ax: "Axes | None" = None,
) -> "Axes":
    """Each part's error on each interval as stairs, over the breaks, with the degrees on top."""
    ax, floor = axes(ax), tol * 1e-8
    ax.vlines(breaks, 0, 1, transform=ax.get_xaxis_transform(), color="0.85", linewidth=0.6)
    for name, values in parts.items():
        if (values > floor).any():
            ax.stairs(np.maximum(values, floor), breaks, baseline=None, label=name, linewidth=1.5)
    ax.axhline(tol, color="0.3", linestyle="--", linewidth=0.8, label="tolerance")
    ax.set(xlabel="t", ylabel="relative error", yscale="log", xlim=breaks[[0, -1]])
    wide = np.diff(breaks) > np.ptp(breaks) / _MOST_LABELS
    top = ax.secondary_xaxis("top")
    top.set_xticks(((breaks[1:] + breaks[:-1]) / 2)[wide], [str(d) for d in degrees[wide]])
    top.tick_params(length=0, labelsize="small")
    top.set_xlabel("degree")
    ax.legend()
    return ax
