import tracemalloc

import gymnasium
import numpy as np
import pytest
from scipy import sparse

import octl
from octl import MDP, ModelError, mdp
from tests.mdp import cases

P = cases.transitions(np.random.default_rng(0), 4, 3)
R = np.random.default_rng(1).normal(size=P.shape)
MEANS = (P * R).sum(axis=2).T


def stacked(array):
    return sparse.csr_array(array.swapaxes(0, 1).reshape(12, 4))


def changed(array, index, value):
    array = array.copy()
    array[index] = value
    return array


FORMS = [np.array, np.ndarray.tolist, stacked, lambda a: [sparse.coo_matrix(m) for m in a]]


@pytest.mark.parametrize("transitions", FORMS)
@pytest.mark.parametrize("rewards", [*FORMS, lambda _: MEANS, lambda _: sparse.csr_array(MEANS)])
def test_every_form_gives_the_same_mdp(transitions, rewards):
    problem = MDP(transitions(P), rewards(R), 0.9).replace(discount=0.5)
    assert np.array_equal([matrix.toarray() for matrix in problem.matrices()], P)
    assert problem.rewards == pytest.approx(MEANS)


def test_later_changes_to_the_arguments_do_not_reach_it():
    transitions, rewards = stacked(P), MEANS.copy()
    problem = MDP(transitions, rewards, 0.9)
    transitions.data[:], rewards[:] = 0, 0
    assert problem.transitions.sum() == 12
    assert np.array_equal(problem.rewards, MEANS)


def test_pairs_are_adopted_without_a_copy():
    matrix, rewards = stacked(P), MEANS.copy()
    problem = MDP.from_pairs(matrix.data, matrix.indices, matrix.indptr, rewards, 0.9).replace(
        discount=1
    )
    for name in "data", "indices", "indptr":
        assert np.shares_memory(getattr(problem.transitions, name), getattr(matrix, name))
    assert np.shares_memory(problem.rewards, rewards)


def test_sparse_input_stays_sparse():
    matrices = mdp.forest(100_000).matrices()
    tracemalloc.start()
    problem = MDP(matrices, matrices, 0.99)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * problem.transitions.nnz
    assert problem.rewards[5] == pytest.approx([0.82, 1])


def test_rounded_rows_are_rescaled():
    problem = MDP(np.full((1, 3, 3), 0.333333), np.ones((1, 3, 3)), 0.999)
    assert octl.solve(problem).values == pytest.approx(1000, abs=1e-8)


def test_rows_that_are_not_used_may_hold_anything():
    allowed = changed(np.ones((4, 3), bool), (1, 2), False)
    spoilt = changed(changed(P, (2, 1), np.nan), (slice(None), 3), 0)
    options = {"allowed": allowed, "terminal": [3]}
    expected = octl.solve(MDP(P, MEANS, 0.9, **options))
    for planner in cases.PLANNERS.values():
        plan = octl.solve(MDP(spoilt, R, 0.9, **options), planner)
        assert plan.q == pytest.approx(expected.q, abs=1e-6)


@pytest.mark.parametrize("terminal", [2, [2], {2}, {2: 0}, "c", np.arange(4) == 2])
@pytest.mark.parametrize("initial", [1, "b", {"b": 1}, [0, 1, 0, 0]])
def test_states_by_number_label_or_mask(terminal, initial):
    problem = MDP(P, R, 1, terminal=terminal, initial=initial, state_labels="abcd")
    assert (problem.terminal.tolist(), problem.initial.tolist()) == ([0, 0, 1, 0], [0, 1, 0, 0])


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"transitions": changed(P, (2, 1), [0.6, 0.6, 0, 0])}, "state 1, action 2 sum to 1.2,"),
        (
            {"transitions": changed(P, (0, 3), 0), "state_labels": "abcd", "action_labels": "xyz"},
            "state 'd', action 'x' sum to 0,.*terminal",
        ),
        ({"transitions": changed(P, (1, 0), [1.5, -0.5, 0, 0])}, "state 0, action 1 is negative"),
        ({"transitions": changed(P, (1, 0, 0), np.nan)}, "state 0, action 1 sum to nan"),
        ({"transitions": P.swapaxes(0, 1)}, "swapaxes"),
        ({"transitions": P[0]}, r"shape \(4, 4\)"),
        ({"transitions": {0: {0: []}}}, "from_function"),
        ({"rewards": MEANS.T}, r"rewards\.T"),
        ({"rewards": changed(MEANS, (2, 0), np.nan)}, "state 2, action 0 is nan"),
        ({"discount": 1.1}, "between 0 and 1"),
        ({"discount": -0.1}, "`discount`"),
        ({"terminal": [4]}, "0 to 3, not 4"),
        ({"terminal": [0, 0, 0, 1]}, "boolean"),
        ({"allowed": changed(np.ones((4, 3)), 2, 0)}, "No action is allowed in state 2"),
        ({"allowed": np.ones((3, 4))}, r"\(4, 3\)"),
        ({"initial": [0.5, 0.4, 0, 0]}, "sum is 0.9"),
        ({"horizon": 2.5}, "`horizon`"),
        ({"final_values": 1}, "needs a `horizon`"),
        ({"payoffs": [1, 0, 0, 0]}, "terminal"),
        ({"state_labels": "abca"}, "3 differ"),
    ],
)
def test_mistakes_are_named(changes, message):
    with pytest.raises(ModelError, match=message):
        MDP(**{"transitions": P, "rewards": MEANS, "discount": 0.9} | changes)


def test_wrong_indices_are_refused():
    with pytest.raises(ModelError, match="state 1, action 0, the next state 2"):
        MDP.from_pairs([1, 1], [0, 2], [0, 1, 2], [[0], [0]], 0.9)
    with pytest.raises(ModelError, match="`indptr` must rise"):
        MDP.from_pairs([1, 1], [0, 1], [0, 1, 3], [[0], [0]], 0.9)


def countdown(state, take):
    return [(0.5, state - take, -1), (0.5, state, -1)]


@pytest.mark.parametrize("states", [None, [5, 4, 3, 2, 1, 0]])
@pytest.mark.parametrize("terminal", [0, [0], {0: 0}, lambda state: state == 0])
def test_outcomes_are_given_in_labels(states, terminal):
    def takes(state):
        return range(1, min(state, 2) + 1)

    problem = MDP.from_function(countdown, states, takes, 1, terminal=terminal, initial=5)
    plan = octl.solve(problem)
    assert plan.initial_value == pytest.approx(-6)
    assert plan.at(4) == (pytest.approx(-4), 2)


@pytest.mark.parametrize(
    ("outcomes", "message"),
    [
        (countdown, "state 0, action 1 leads to -1"),
        (lambda s, a: (1.0, s, 0), "list of .probability"),
        (lambda s, a: [(1, [s], 0)], "hashable"),
        (lambda s, a: [(0.7, s, 0)], "state 0, action 1 sum to 0.7"),
    ],
)
def test_wrong_outcomes_are_named(outcomes, message):
    with pytest.raises(ModelError, match=message):
        MDP.from_function(outcomes, 3, [1], 0.9)


def test_the_plan_earns_its_value_in_the_environment():
    env = gymnasium.make(cases.TAXI)
    plan = octl.solve(MDP.from_gymnasium(env, 1))
    for seed in range(5):
        start = state = env.reset(seed=seed)[0]
        total, done = 0, False
        while not done:
            state, reward, done, truncated, _ = env.step(plan.policy(state))
            total += reward
            assert not truncated
        assert total == pytest.approx(plan.values[start])


def test_an_environment_without_a_table_is_refused():
    with pytest.raises(ModelError, match="no table"):
        MDP.from_gymnasium("CartPole-v1", 0.9)
