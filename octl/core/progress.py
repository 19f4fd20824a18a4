"""Progress bars."""

import sys
from collections.abc import Iterable
from importlib import import_module
from typing import Any


def progress(
    description: str, iterable: Iterable[Any] | None = None, total: float | None = None
) -> Any:
    """A tqdm bar that appears after two seconds, only in a terminal or notebook, then clears."""
    notebook = "ipykernel" in sys.modules
    # `tqdm.auto` imports asyncio, which takes as long as a small solve.
    tqdm = import_module("tqdm.auto" if notebook else "tqdm").tqdm
    hidden = False if notebook else None
    return tqdm(iterable, description, total, leave=False, delay=2, disable=hidden)
