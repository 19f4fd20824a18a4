"""Objects from what `encode` wrote. Only octl's own classes are made, and none is called."""

import dataclasses
import importlib
import pkgutil
from collections.abc import Callable, Iterator
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from octl.core.frozen import Frozen
from octl.core.problem import Integral
from octl.core.storage.encode import COLLECTIONS, MAPPINGS, name_of
from octl.native import Formula, Table, keeping_tables
from octl.native.tape import Tape

_FROM_TEXT = {"float": float, "complex": complex, "Path": Path}
_ROOMS = "core collocation hjb feedback mdp bridge learn bandits systems study".split()


def decode(root: Any, objects: list[dict[str, Any]], array: Callable[[int], np.ndarray]) -> Any:
    """The object that `root` stands for. `array(n)` reads the n-th array."""
    made: list[Any] = []

    def value(entry: Any) -> Any:
        return made[entry["ref"]] if isinstance(entry, dict) else entry

    with keeping_tables():
        for entry in objects:
            made.append(_make(entry, value, array))
    return value(root)


def _make(entry: dict[str, Any], value: Callable[[Any], Any], array: Any) -> Any:
    match kind := entry["type"]:
        case _ if kind in _FROM_TEXT:
            return _FROM_TEXT[kind](entry["text"])
        case _ if kind in COLLECTIONS:
            return COLLECTIONS[kind](map(value, entry["items"]))
        case _ if kind in MAPPINGS:
            return MAPPINGS[kind]((value(k), value(v)) for k, v in entry["items"])
        case "array":
            return array(entry["array"]).reshape(entry["shape"])
        case "scalar":
            return array(entry["array"]).ravel()[0]
        case "Integral":
            return Integral(*map(value, entry["items"]))
        case "Table":
            return Table(value(entry["data"]))
        case "Formula":
            return Formula.from_tape(value(entry["tape"]))
        case "Tape":
            sizes = tuple(entry["input_sizes"]), tuple(entry["output_sizes"])
            if sum(sizes[0]) > 1e7:
                raise ValueError("a formula has too many inputs")
            steps, callees = map(tuple, entry["instructions"]), map(value, entry["callees"])
            return Tape(*sizes, tuple(steps), tuple(entry["results"]), tuple(callees))
        case "csr":
            from scipy.sparse import csr_array

            matrix = csr_array(tuple(map(value, entry["items"])), shape=tuple(entry["shape"]))
            matrix.check_format(full_check=True)
            return matrix
    return _record(_class(kind), {name: value(field) for name, field in entry["fields"].items()})


def _record(kind: type[Frozen], fields: dict[str, Any]) -> Frozen:
    record = object.__new__(kind)
    # A field added since the file was written takes its default.
    state = {f.name: f.default for f in record._fields()} | fields
    if len(state) > len(record._fields()) or any(v is dataclasses.MISSING for v in state.values()):
        raise ValueError(f"a {kind.__name__} has the wrong fields, {sorted(fields)}")
    record._set(**state)
    return record


@cache
def _class(name: str) -> type[Frozen]:
    room = name.partition(".")[0]
    for _ in _importing(room) if room in _ROOMS else ():
        for kind in subclasses(Frozen):
            if kind.__module__.startswith("octl.") and name_of(kind) == name:
                return kind
    raise ValueError(f"this version of octl has no `{name}`")


def _importing(room: str) -> Iterator[None]:
    """Yields as a room's modules load, so that the search can stop before the slow ones."""
    package = importlib.import_module(f"octl.{room}")
    yield
    for module in pkgutil.walk_packages(package.__path__, f"octl.{room}."):
        importlib.import_module(module.name)
        yield


def subclasses(base: type[Frozen]) -> set[type[Frozen]]:
    return {found for child in base.__subclasses__() for found in (child, *subclasses(child))}
