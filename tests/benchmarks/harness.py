"""Races between octl and its peers: the same work, side by side, each in a fresh process.

A `race_*.py` module lists its races as `RACES`. At its top it imports only the standard
library, NumPy, this module and its neighbours here, since peers load it in venvs of their own.

    def octl_cartpole(tol):
        import octl                      # imports and loading data are not timed

        def work():                      # timed: first call, then warm calls
            return octl.solve(...).cost

        return work, lambda cost: abs(cost / 58.80766746 - 1)   # the answer's error, not timed

    RACES = [
        Race("cart-pole, refined", accuracy=1e-6, target=10, entries=[
            Entry("octl", octl_cartpole, (1e-6,)),
            Entry("MAPTOR", maptor_cartpole, requires=("maptor==0.2.1",)),
        ]),
    ]

The first entry is octl's. Run `python tests/benchmarks/run.py TOPIC`; see its `--help`.
"""

import hashlib
import importlib
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

HERE = Path(__file__).parent
PEERS = Path(os.environ.get("OCTL_PEERS", Path.home() / ".cache" / "octl-peers"))
THREAD_SETTINGS = ["OCTL_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "NUMBA_NUM_THREADS"]


@dataclass(frozen=True)
class Entry:
    """One contender. With `requires`, it runs in a venv that has those packages, not octl."""

    name: str
    prepare: Callable
    arguments: tuple = ()
    requires: tuple[str, ...] = ()
    units: float = 1  # Times are divided by this, so a slow peer may do fewer steps.
    repeats: int = 5  # Warm calls, but for 0.3 to 2 seconds in all. 0 times the first only.


@dataclass(frozen=True)
class Race:
    """The ratio is the time of the fastest peer whose error is within `accuracy`, over octl's.

    `clocks` says which time counts for octl and for the peers: "first" or "warm". Races that
    share a `group` are summed up by the geometric mean of their ratios, which `target` is then for.
    """

    name: str
    entries: list[Entry]
    accuracy: float
    target: float
    clocks: tuple[str, str] = ("warm", "warm")
    group: str | None = None


def python_with(requires):
    """The interpreter of a venv that holds `requires`, made on first use."""
    if not requires:
        return sys.executable
    venv = PEERS / hashlib.sha256(" ".join(requires).encode()).hexdigest()[:12]
    python = venv / "bin" / "python"
    if not (venv / "ready").exists():
        subprocess.run([sys.executable, "-m", "venv", "--clear", venv], check=True)
        subprocess.run([python, "-m", "pip", "install", "-q", "numpy", *requires], check=True)
        (venv / "ready").touch()
    return python


def measure(module, race, entry, threads):
    """Run one entry on `threads` cores: its first and warm seconds, error, and peak megabytes."""
    python = python_with(importlib.import_module(module).RACES[race].entries[entry].requires)
    command = [python, __file__, module, str(race), str(entry), str(threads)]
    # An empty cache, so that a first call includes lowering the model.
    with tempfile.TemporaryDirectory() as cache:
        settings = dict.fromkeys(THREAD_SETTINGS, str(threads))
        settings |= {"MPLBACKEND": "Agg", "OCTL_CACHE": cache}
        done = subprocess.run(command, env=os.environ | settings, capture_output=True, text=True)
    if done.returncode:
        return {"failed": done.stderr.strip()[-2000:] or f"exit code {done.returncode}"}
    return json.loads(done.stdout.rpartition("RESULT ")[2].splitlines()[0])


def _run_here(module, race, entry, threads):
    if hasattr(os, "sched_setaffinity"):  # Holds peers that ignore the thread settings, too.
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, (cores * 2)[os.getpid() % len(cores) :][: int(threads)])
    entry = importlib.import_module(module).RACES[int(race)].entries[int(entry)]
    work, error = entry.prepare(*entry.arguments)
    walls, cpus = [], []
    spent = 0.0
    while (len(walls) <= entry.repeats and spent < 2) or (entry.repeats and spent < 0.3):
        wall, cpu = time.perf_counter(), time.process_time()
        answer = work()
        walls.append(time.perf_counter() - wall)
        cpus.append(time.process_time() - cpu)
        spent += walls[-1] * (len(walls) > 1)
    whose = resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN
    peak = max(resource.getrusage(who).ru_maxrss for who in whose) / 1024
    times = {
        "first": walls[0],
        "warm": min(walls[1:] or walls),
        "first cpu": cpus[0],
        "warm cpu": min(cpus[1:] or cpus),
    }
    result = {name: seconds / entry.units for name, seconds in times.items()}
    print("RESULT", json.dumps(result | {"error": float(error(answer)), "megabytes": peak}))


if __name__ == "__main__":
    _run_here(*sys.argv[1:])
