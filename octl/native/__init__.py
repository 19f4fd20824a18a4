"""CasADi expressions as vectorised, threaded machine code."""

from octl.native.formula import Formula
from octl.native.loop import Loop
from octl.native.table import Table, keeping_tables
from octl.native.threads import get_threads, parallel, set_threads, using_threads

__all__ = [
    "Formula",
    "Loop",
    "Table",
    "get_threads",
    "keeping_tables",
    "parallel",
    "set_threads",
    "using_threads",
]
