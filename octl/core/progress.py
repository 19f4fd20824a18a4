"""Progress bars."""

import sys
from collections.abc import Iterable
from typing import Any


def progress(
    description: str, iterable: Iterable[Any] | None = None, total: float | None = None
) -> Any:
    """A tqdm bar that appears after two seconds, only in a terminal or notebook, then clears."""
    from tqdm.auto import tqdm

    hidden = False if "ipykernel" in sys.modules else None
    return tqdm(iterable, description, total, leave=False, delay=2, disable=hidden)
