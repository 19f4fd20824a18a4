import numpy as np
import pytest

import octl
from octl import mdp


def test_a_gridworld_is_a_map_with_arrows():
    plan = octl.solve(mdp.four_by_three())
    ax = plan.plot()
    image, (arrows,) = ax.images[0].get_array(), ax.collections
    assert image.mask[1, 1]
    assert image.compressed() == pytest.approx(plan.values)
    assert np.sign(arrows.U).tolist() == [1, 1, 1, 0, 0, 0, -1, -1, -1]
    assert np.sign(arrows.V).tolist() == [0, 0, 0, -1, -1, -1, 0, 0, 0]
    ax.figure.canvas.draw()


def test_other_states_give_curves():
    plan = octl.solve(mdp.inventory())
    ax = plan.plot()
    assert np.array_equal(ax.lines[0].get_ydata(), plan.values)
    assert np.array_equal(ax.figure.axes[1].lines[0].get_ydata(), 2 * plan.actions)


def test_residuals_lie_below_their_bound():
    ax = octl.solve(mdp.river_swim(), octl.ValueIteration()).plot_convergence()
    residuals, spans, bound = (line.get_ydata() for line in ax.lines)
    assert (residuals <= bound).all()
    assert spans[-1] < 1e-6
