"""Values carried from one grid to another, to sixth order where they are smooth."""

import numpy as np

from octl.core.grid import Grid
from octl.core.variables import wrap
from octl.hjb.slabs import in_slabs

_POINTS = 6


def resample(
    values: np.ndarray,
    source: Grid,
    target: Grid,
    *,
    smooth: bool = True,
    outside: float | None = None,
) -> np.ndarray:
    """`values` on `source`, at the nodes of `target`.

    Interpolation is linear near kinks and jumps, and everywhere unless `smooth`. Nodes beyond the
    source's box get `outside`, or else the value at its edge.
    """
    for axis, (n, wraps) in enumerate(zip(source.shape, source.periodic, strict=True)):
        places, middle = target.axes[axis], (source.lo[axis] + source.hi[axis]) / 2
        if target.periodic[axis]:
            places = middle + wrap(places - middle)
        position = (places - source.lo[axis]) / source.spacing[axis]
        beyond = ~wraps & (np.abs(2 * position - (n - 1)) > n - 1 + 1e-6)
        position = position.round(9) % n if wraps else position.round(9).clip(0, n - 1)
        lines = np.moveaxis(values, axis, -1)
        if (position % 1).any():
            lines = _between(lines, position, bool(wraps), smooth and n >= _POINTS)
        else:
            lines = lines[..., position.astype(int)]
        if outside is not None:
            lines[..., beyond] = outside
        values = np.moveaxis(lines, -1, axis)
    return np.ascontiguousarray(values)


def halved(grid: Grid) -> Grid:
    """The same box with about twice the spacing, but no fewer than five nodes an axis."""
    return grid.resized([max((n + 1) // 2, min(n, 5)) for n in grid.shape])


def widened(grid: Grid, below: np.ndarray, above: np.ndarray) -> Grid:
    """The same nodes, and so many more on each axis below and above them."""
    lo, hi = grid.lo - below * grid.spacing, grid.hi + above * grid.spacing
    axes = zip(grid.states.labels, lo, hi, grid.shape + below + above, grid.periodic, strict=True)
    return grid.replace(**{name: (a, b, n) for name, a, b, n, wraps in axes if not wraps})


def lagrange_weights(position: np.ndarray, count: int) -> np.ndarray:
    """(positions, count): the weights of nodes 0, 1, … in the polynomial through them."""
    others = [np.delete(np.arange(count), k) for k in range(count)]
    terms = [(position[:, None] - rest) / (k - rest) for k, rest in enumerate(others)]
    return np.prod(terms, axis=2).T


def _between(lines: np.ndarray, position: np.ndarray, wraps: bool, smooth: bool) -> np.ndarray:
    n, rules = lines.shape[-1], []
    for count in (2, 4, _POINTS) if smooth else (2,):
        first = np.floor(position).astype(int) - (count // 2 - 1)
        first = first if wraps else first.clip(0, n - count)
        weights = lagrange_weights(position - first, count).T.astype(lines.dtype)
        rules.append([((first + k) % n, weight) for k, weight in enumerate(weights)])

    def fill(out: np.ndarray, part: np.ndarray) -> None:
        linear, *higher = (sum(part[..., at] * weight for at, weight in rule) for rule in rules)
        out[...] = linear
        if higher:
            cubic, quintic = (h - linear for h in higher)
            # Where the values are smooth, each correction is far smaller than the one before.
            out += np.where(np.abs(quintic - cubic) <= np.abs(cubic) / 16, quintic, 0)

    result = np.empty((*lines.shape[:-1], len(position)), lines.dtype)
    in_slabs(fill, result, lines)
    return result
