"""Axes to draw on, and text that is safe to draw."""

from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from matplotlib.axes import Axes


def axes(ax: "Axes | None" = None, **figure: Any) -> "Axes":
    """`ax`, or the axes of a new figure."""
    return ax if ax is not None else subplots(1, 1, **figure)[0, 0]


def subplots(rows: int, columns: int, **options: Any) -> np.ndarray:
    """The axes of a new figure, (rows, columns)."""
    import matplotlib.pyplot as plt

    return plt.subplots(rows, columns, squeeze=False, layout="constrained", **options)[1]


def plain(text: object) -> str:
    """A user's name, which Matplotlib must neither read as mathematics nor drop from a legend."""
    text = str(text).replace("$", r"\$")
    return f" {text}" if text.startswith("_") else text
