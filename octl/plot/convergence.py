"""Errors against the size of the grid and against time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from octl.plot.axes import plain, subplots


def curves(
    nodes: Sequence[float],
    errors: Mapping[str, np.ndarray],
    seconds: Mapping[str, np.ndarray],
    orders: Mapping[str, float],
    label: str,
    ax: Any = None,
) -> np.ndarray:
    """Draw on a pair of axes, or by size alone on a single one, and return the axes as an array."""
    from matplotlib.ticker import LogLocator, NullFormatter, NullLocator

    panels = np.ravel(subplots(1, 2, figsize=(9, 3.8), sharey=True) if ax is None else ax)
    for name, error in errors.items():
        order = f" (order {orders[name]:.2g})" if np.isfinite(orders[name]) else ""
        for panel, across in zip(panels, (nodes, seconds[name]), strict=False):
            panel.plot(across, np.where(error > 0, error, np.nan), "o-", label=plain(name) + order)
    drawn = any((error > 0).any() for error in errors.values())
    for panel, across in zip(panels, ("nodes along an axis", "seconds"), strict=False):
        panel.set(
            xlabel=across, **dict.fromkeys(("xscale", "yscale"), "log" if drawn else "linear")
        )
        panel.grid(alpha=0.3)
        if drawn:
            panel.xaxis.set(
                major_locator=LogLocator(subs=(1, 2, 5)), minor_formatter=NullFormatter()
            )
            panel.xaxis.set_major_formatter("{x:g}")
    panels[0].set_xticks(nodes, [f"{n:.0f}" for n in nodes])
    panels[0].xaxis.set_minor_locator(NullLocator())
    panels[0].set_ylabel(label)
    panels[0].legend()
    return panels
