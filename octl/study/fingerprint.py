"""A digest of everything in a function and its arguments that could change its result."""

import dis
import hashlib
import os
import site
import sys
import sysconfig
from collections.abc import Iterator
from functools import cache
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np

from octl.native import Formula

_LIBRARIES = (
    *(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")),
    site.getusersitepackages(),
    os.path.dirname(os.path.dirname(__file__)) + os.sep,
)


def fingerprint(value: Any) -> str:
    """Equal in any process for equal values, and different if any part differs.

    The user's own functions, classes and modules count by their code and by the globals that it
    names, to any depth. Installed ones count by name and version.
    """
    digest = hashlib.sha256()
    for part in _parts(value, []):
        digest.update(f"{len(part)}:".encode())
        digest.update(part)
    return digest.hexdigest()


def _parts(value: Any, within: list[int]) -> Iterator[bytes]:
    if value is None or value is ... or type(value) in (bool, int, float, complex, str, bytes):
        yield repr(value).encode()
    elif id(value) in within:
        yield f"cycle {within.index(id(value))}".encode()
    elif type(value) is np.ndarray and not value.dtype.hasobject:
        yield f"{value.dtype} {value.shape}".encode()
        yield value.tobytes()
    else:
        pieces = _pieces(value)
        yield f"{type(value).__name__} {len(pieces)}".encode()
        for piece in pieces:
            yield from _parts(piece, [*within, id(value)])


def _pieces(value: Any) -> list[Any]:
    if type(value) in (list, tuple):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if type(value) in (set, frozenset):
        return sorted(map(fingerprint, value))
    if isinstance(value, Formula):
        return [repr(value.tape.signature()), value.input_sizes, value.tape.externals()]
    if isinstance(value, CodeType):
        return [value.co_code, value.co_consts, value.co_names, value.co_varnames]
    if isinstance(value, ModuleType):
        return [value.__name__, _version(value.__name__)]
    if isinstance(value, staticmethod | classmethod | property):
        return [getattr(value, "fget", None) or value.__func__]  # type: ignore[union-attr]
    if isinstance(value, FunctionType):
        cells = [cell.cell_contents for cell in value.__closure__ or ()]
        if _installed(value.__code__.co_filename):
            own = [cell for cell in cells if isinstance(cell, FunctionType)]
            return [value.__qualname__, _version(value.__module__), own]
        return [value.__code__, value.__defaults__, value.__kwdefaults__, cells, _globals(value)]
    if isinstance(value, type):
        if _installed_module(sys.modules.get(value.__module__)):
            return [value.__qualname__, _version(value.__module__)]
        members = [item for item in vars(value).items() if _defines(*item)]
        return [value.__qualname__, value.__bases__, members]
    if callable(value) and hasattr(value, "__wrapped__"):
        return [value.__wrapped__]
    try:
        recipe = value.__reduce_ex__(4)
    except TypeError:
        return []  # Locks, open files and the like hold no input.
    if isinstance(recipe, str):
        return [recipe]
    return [list(part) if isinstance(part, Iterator) else part for part in recipe]


def _defines(name: str, member: Any) -> bool:
    """Whether a class's member is of the user's making, not Python's book-keeping."""
    return isinstance(member, FunctionType) or not name.startswith(("__", "_abc_"))


def _globals(function: FunctionType) -> list[Any]:
    """The globals that a function reads, and what it may read of the user's own modules."""
    codes, found = [function.__code__], {}
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
    names = sorted({name for code in codes for name in code.co_names})
    for step in (step for code in codes for step in dis.get_instructions(code)):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME") and step.argval in function.__globals__:
            found[step.argval] = function.__globals__[step.argval]
        elif step.opname == "IMPORT_NAME":
            found[f"import {step.argval}"] = _imported(step.argval, function)
    values = list(found.values())
    for module in values:
        if isinstance(module, ModuleType) and not _installed_module(module):
            read = [vars(module)[name] for name in names if name in vars(module)]
            values += [item for item in read if not any(item is known for known in values)]
    return values


def _imported(name: str, function: FunctionType) -> ModuleType | None:
    from importlib import import_module

    try:
        return import_module(name or ".", function.__globals__.get("__package__"))
    except (ImportError, TypeError):
        return None


def _installed(filename: str) -> bool:
    return filename.startswith((*_LIBRARIES, "<frozen"))


def _installed_module(module: ModuleType | None) -> bool:
    if module is None or module.__name__ == "__main__":
        return False
    return _installed(getattr(module, "__file__", None) or "<frozen")


@cache
def _version(module: str | None) -> str:
    package = (module or "").partition(".")[0]
    return f"{module} {getattr(sys.modules.get(package), '__version__', '')}"
