import base64
import io

import matplotlib.pyplot as plt
import numpy as np
import pytest
from PIL import Image, ImageSequence

import octl
from octl.systems import pendulum, sketched

QUICK = {"fps": 2, "size": (240, 200)}


def sweep(model, start, end):
    return octl.Trajectory(model, [0, 2], [start, end], np.zeros((2, model.controls.size)))


def dots(animation):
    """The (right, up) pixel at the middle of all that is in the first colour, in each frame."""
    places = []
    for frame in ImageSequence.Iterator(Image.open(io.BytesIO(animation.gif))):
        blue = np.abs(np.array(frame.convert("RGB"), int) - [31, 119, 180]).max(axis=-1) < 12
        places.append(np.argwhere(blue).mean(axis=0)[::-1] * [1, -1])
    return np.array(places)


def test_the_bob_goes_round_a_circle_in_the_saved_gif(tmp_path):
    run = sweep(pendulum().model, [0, 0], [2 * np.pi, 0])
    animation = octl.animate(run, tmp_path / "swing.gif", **QUICK)
    offsets = dots(animation) - dots(animation)[:4].mean(axis=0)

    compass = np.array([(0, 1), (-1, 0), (0, -1), (1, 0), (0, 1)])
    assert offsets / np.abs(offsets).max() == pytest.approx(compass, abs=0.05)
    assert (tmp_path / "swing.gif").read_bytes() == animation.gif
    assert base64.b64encode(animation.gif).decode() in animation._repr_html_()
    assert not plt.get_fignums()


@pytest.mark.parametrize("states", [["a"], ["a", "b"], ["c", "y", "x"]])
def test_a_model_without_a_drawing_gets_a_moving_dot(states):
    model = octl.Model(lambda x: x, states=states)
    end = [-1 if name == "c" else 1 for name in states]

    steps = np.diff(dots(octl.animate(sweep(model, np.zeros(len(end)), end), **QUICK)), axis=0)
    assert len(steps) == 4
    assert (steps > 10).all()


@pytest.mark.parametrize(
    "draw",
    [
        lambda ax, x, u, p: ax.plot(x.size * p.T, p["gains"][0, 1], "o"),
        lambda ax, state, control, constants: ax.plot(state[0] * constants.T, 0, "o"),
        lambda ax, x, marker="o": ax.plot(x["size"], 0, marker),
        lambda ax, *values: ax.plot(values[0][0] * values[2].T, 0, "o"),
        lambda ax, t: (ax.clear(), ax.scatter(t, 0)),
        lambda ax, x: ax.add_patch(plt.Circle((np.sum(x), 0), 0.05)),
        lambda ax, x: (ax.plot(0, 0, "o"), ax.set_xlim(-0.2 - x.size, 1.2 - x.size)),
    ],
)
def test_a_users_own_drawing_moves_and_leaves_nothing_behind(draw):
    model = octl.Model(lambda x: x, states=["size"], params={"T": 2, "gains": np.eye(2)}, draw=draw)
    steps = np.diff(dots(octl.animate(sweep(model, [0], [1]), **QUICK)), axis=0)

    assert steps[0, 0] > 20
    assert steps == pytest.approx(np.tile([steps[0, 0], 0], (4, 1)), abs=1.5)


def test_a_sketch_follows_its_states_when_they_are_reordered():
    model = pendulum().model
    swapped = model.replace(states={"omega": octl.Real(), "theta": octl.Angle()})

    same = octl.animate(sweep(model, [0, 5], [2, 5]), **QUICK)
    assert octl.animate(sweep(swapped, [5, 0], [5, 2]), **QUICK).gif == same.gif


def test_a_batch_plays_together_and_long_runs_are_sped_up():
    runs = octl.simulate(pendulum(), lambda x: [0], initial=[[1, 0], [-1, 0]], duration=60, dt=1)
    animation = octl.animate(runs, fps=1, size=(240, 200))

    assert animation.frames == 16
    assert np.ptp(dots(animation)[:, 0]) < 2  # The two mirror each other.
    assert octl.animate(runs[0], speed=30, **QUICK).frames == 5


def test_a_run_that_blows_up_can_be_watched():
    model = octl.Model(lambda x: x**2, states=["a", "b"])
    run = octl.simulate(octl.Problem(model, horizon=2, initial=[1, 0.5]), lambda x: [])

    assert run.status == "violated"
    assert len(dots(octl.animate(run, **QUICK))) == 5


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"run": pendulum()}, "octl.simulate"),
        ({"path": "swing.mp4"}, "must end in .gif"),
        ({"path": "absent/swing.gif"}, "no folder"),
        ({"speed": 0}, "`speed`"),
        ({"speed": 1e-9}, "GB of memory"),
        ({"draw": lambda ax, x, u, p: None}, "drew nothing"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(octl.ModelError, match=message):
        octl.animate(**{"run": sweep(pendulum().model, [0, 0], [1, 0])} | QUICK | changes)


def test_an_unknown_kind_of_part_is_named():
    with pytest.raises(octl.ModelError, match="Did you mean `link`"):
        sketched(pendulum().model, lambda x: [("line", [(0, 0), x])])
