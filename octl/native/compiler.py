"""LLVM IR to machine code for this processor, with the recent results kept."""

import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import cache
from typing import Any

_KEPT = 128
_recent: OrderedDict[Hashable, "Code"] = OrderedDict()
_lock = threading.Lock()
_clock = threading.local()


@dataclass(frozen=True)
class Code:
    """The address of `main`, valid while this object lives."""

    address: int
    engine: Any


def compiled(key: Hashable, write: Callable[[], str]) -> Code:
    """The code for `key`, compiling the IR that `write` returns unless it is still at hand."""
    with _lock:
        if (code := _recent.pop(key, None)) is None:
            started = time.perf_counter()
            code = _compile(write())
            add_compile_seconds(time.perf_counter() - started)
        _recent[key] = code
        if len(_recent) > _KEPT:
            _recent.popitem(last=False)
    return code


def compile_seconds() -> float:
    """How long the calling thread has waited for compilers so far."""
    return getattr(_clock, "seconds", 0.0)


def add_compile_seconds(seconds: float) -> None:
    _clock.seconds = compile_seconds() + seconds


@cache
def vector_bytes() -> int:
    """The width of this processor's vector registers."""
    features = _llvm().get_host_cpu_features()
    return 64 if features.get("avx512f") else 32 if features.get("avx") else 16


@cache
def _llvm() -> Any:
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    return llvm


def _compile(text: str) -> Code:
    llvm = _llvm()
    # A context of its own, so that all the module's memory goes when the code does.
    context = llvm.create_context()
    module = llvm.parse_assembly(text, context)
    module.verify()
    # The IR is already in vector form, so the code generator alone does the optimising.
    machine = llvm.Target.from_triple(llvm.get_process_triple()).create_target_machine(
        cpu=llvm.get_host_cpu_name(),
        features=llvm.get_host_cpu_features().flatten(),
        opt=1,
        jit=True,
    )
    engine = llvm.create_mcjit_compiler(module, machine)
    engine.finalize_object()
    return Code(engine.get_function_address("main"), engine)
