import matplotlib.pyplot as plt
import numpy as np
import pytest

from octl import Angle, Grid, Model, Real
from octl.plot.fields import Plane, field

GRID = Grid(Model(lambda: (0, 0, 0), states={"a": Angle(), "b": Real(-1, 1), "c": Angle()}), 8)


def test_a_plane_cuts_at_the_nearest_node_round_the_turn():
    plane = Plane.of(GRID, {"c": 3.1})

    assert plane.cut == {2: 0}
    assert np.array_equal(plane.nodes, plane.take(GRID.nodes))
    with pytest.raises(ValueError, match="off the grid"):
        Plane.of(GRID, {"b": 2})


def test_infinite_values_are_masked_and_paths_wrap():
    values = np.where(np.eye(8), np.inf, 1.0)

    ax = field(Plane.of(GRID), values, "v", paths=[np.array([[3, 0, 0], [3.3, 0, 0]])])

    assert ax.collections[0].get_array().mask.sum() == 8
    assert ax.lines[0].get_xdata() == pytest.approx([3, np.nan, 3.3 - 2 * np.pi], nan_ok=True)
    plt.close("all")
