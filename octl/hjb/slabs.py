"""NumPy's passes over large arrays, shared among the threads."""

from collections.abc import Callable

import numpy as np

from octl.native import parallel

# A slab of about this many numbers stays in the cache, and is worth waking a thread for.
_SIZE = 100_000


def in_slabs(work: Callable[..., object], *arrays: np.ndarray) -> None:
    """Call `work` on matching slices of `arrays`, cut along the first axis."""
    length, size = len(arrays[0]), max(a.size for a in arrays)
    if arrays[0].ndim < 2 or size < 2 * _SIZE:
        work(*arrays)
        return
    step = max(1, length * _SIZE // size)
    parallel(lambda k: work(*(a[k : k + step] for a in arrays)), range(0, length, step))


def assign(target: np.ndarray, source: np.ndarray | float) -> None:
    """`target[...] = source`."""
    in_slabs(np.copyto, target, np.broadcast_to(source, target.shape))
