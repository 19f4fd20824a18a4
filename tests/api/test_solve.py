import subprocess
import sys

import pytest

import octl


def test_a_refusal_names_the_part_and_methods_that_can():
    model = octl.Model(lambda u: u, states=["x"], controls=["a"], noise=0.1)
    with pytest.raises(octl.UnsupportedError, match=r"Collocation cannot handle noise.*HJB"):
        octl.solve(octl.Problem(model, horizon=1))
    with pytest.raises(octl.ModelError, match=r"Call it: HJB\("):
        octl.solve(octl.Problem(model, horizon=1), octl.HJB)


def test_stating_and_solving_load_no_heavy_library():
    script = (
        "import sys, octl; octl.solve(octl.systems.pendulum().replace(horizon=1));"
        "print(*{'matplotlib', 'numba', 'scipy', 'sklearn', 'gymnasium'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).split() == []


def test_every_public_name_loads():
    assert [name for name in octl.__all__ if getattr(octl, name) is None] == []
