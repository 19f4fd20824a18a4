import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

import octl
from octl import bandits
from octl.bandits import draws, loop
from octl.native import using_threads

TWO = bandits.Bernoulli([0.9, 0.8])
TEN = bandits.Bernoulli([0.1] + [0.05] * 3 + [0.02] * 3 + [0.01] * 3)
TESTBED = bandits.Gaussian(np.zeros(10), spread=1)
RULES = [
    bandits.EpsilonGreedy(),
    bandits.UCB1(),
    bandits.KLUCB(),
    bandits.Thompson(),
    bandits.Gradient(),
]


def agree(a, b):
    return abs(a.regret[-1] - b.regret[-1]) < 4 * np.hypot(
        a.standard_error[-1], b.standard_error[-1]
    )


def test_lai_robbins_constants():
    assert TWO.lai_robbins == pytest.approx(2.252100, abs=1e-6)
    assert TEN.lai_robbins == pytest.approx(17.445174, abs=1e-6)
    assert bandits.Gaussian([1, 0.5, 1], sd=2).lai_robbins == 16
    assert bandits.Bernoulli([1, 0.5]).lai_robbins == 0
    assert TESTBED.lai_robbins is None


@pytest.mark.parametrize(
    ("arms", "rule", "regret", "error"),
    [
        (TWO, bandits.Thompson(), 9.5, 0.5),
        (TWO, bandits.UCB1(), 89.6, 0.9),
        (TEN, bandits.Thompson(), 81.2, 1.0),
        (TEN, bandits.UCB1(), 501.3, 0.9),
    ],
)
def test_regret_matches_a_separate_implementation(arms, rule, regret, error):
    result = bandits.play(arms, rule, steps=10_000, runs=150, rng=0)
    assert abs(result.regret[-1] - regret) < 3 * np.hypot(error, result.standard_error[-1])


@pytest.mark.parametrize("shape", [0.3, 1, 2.5, 40, 1e5])
def test_gamma_draws_follow_the_gamma_law(shape):
    streams = np.random.default_rng(0).integers(2**64, size=200_000, dtype=np.uint64)
    drawn = np.empty(len(streams))
    draws.gammas(np.full(len(drawn), float(shape)), streams, drawn)
    assert stats.kstest(drawn, stats.gamma(shape).cdf).pvalue > 1e-3


def test_gaussian_rewards_are_normal_into_the_tails():
    class Recorder:
        def __call__(self):
            return 0

        def update(self, arm, reward):
            seen.append(reward)

    seen = []
    bandits.play(bandits.Gaussian([3, 0], sd=2), Recorder(), steps=100, runs=10_000, rng=0)
    z = (np.concatenate(seen) - 3) / 2
    assert stats.kstest(z[::5], "norm").pvalue > 1e-3
    assert np.sum(np.abs(z) > 3.7) == pytest.approx(2e6 * stats.norm.sf(3.7), rel=0.2)


@given(
    st.lists(st.tuples(st.integers(1, 500), st.floats(0, 1)), min_size=2, max_size=6),
    st.floats(0.5, 12),
)
def test_kl_ucb_finds_the_largest_index(records, level):
    counts, shares = np.array(records, float).T.copy()
    means, scores = np.rint(shares * counts) / counts, np.empty(len(counts))
    loop._kl_indices(
        counts, means, -special.entr(means) - special.entr(1 - means), level, 0, scores
    )
    lo, hi = means.copy(), np.ones_like(means)
    for _ in range(50):
        q = (lo + hi) / 2
        fits = counts * (special.rel_entr(means, q) + special.rel_entr(1 - means, 1 - q)) <= level
        lo, hi = np.where(fits, q, lo), np.where(fits, hi, q)
    assert scores.max() == pytest.approx(lo.max(), abs=1e-8)
    assert lo[scores.argmax()] == pytest.approx(lo.max(), abs=1e-8)


def test_rules_agree_with_their_definitions_in_numpy():
    class Softmax:
        def reset(self, runs, arms):
            self.h, self.total, self.t = np.zeros((runs, arms)), 0, 0

        def __call__(self, rng):
            return self.h + rng.gumbel(size=self.h.shape)

        def update(self, arm, reward):
            self.total, self.t = self.total + reward, self.t + 1
            slope = np.eye(10)[arm] - special.softmax(self.h, axis=1)
            self.h += 0.1 * (reward - self.total / self.t)[:, None] * slope

    twins = {
        bandits.UCB1(2): lambda t, counts, means: means + 2 * np.sqrt(np.log(t) / counts),
        bandits.Thompson(): lambda counts, means, rng: np.where(
            counts, rng.normal(means, counts**-0.5), np.inf
        ),
        bandits.EpsilonGreedy(0.2): lambda means, rng: means * (rng.random((len(means), 1)) > 0.2),
        bandits.Gradient(): Softmax(),
    }
    arms = bandits.Gaussian(np.linspace(0, 2, 10))
    for pair in twins.items():
        assert agree(*bandits.race(arms, pair, steps=200, runs=500, rng=1).results.values())


@pytest.mark.parametrize("rule", RULES, ids=repr)
def test_the_order_of_the_arms_does_not_matter(rule):
    means = [0.3, 0.1, 0.1]
    assert agree(
        *(
            bandits.play(bandits.Bernoulli(m), rule, steps=12, runs=20_000, rng=0)
            for m in (means, means[::-1])
        )
    )


@given(
    st.sampled_from(RULES), st.lists(st.floats(0, 1), min_size=2, max_size=5), st.integers(1, 40)
)
def test_regret_is_pulls_times_gaps(rule, means, steps):
    result = bandits.play(bandits.Bernoulli(means), rule, steps=steps, runs=3, rng=0)
    assert (result.counts.sum(axis=1) == steps).all()
    assert result.final == pytest.approx(result.counts @ (max(means) - np.array(means)))
    assert result.regret[-1] == pytest.approx(result.final.mean())


def test_forgetting_wins_on_drifting_arms():
    rules = {"mean": bandits.EpsilonGreedy(), "forgets": bandits.EpsilonGreedy(step_size=0.1)}
    race = bandits.race(bandits.Drifting(np.zeros(10)), rules, steps=10_000, runs=40, rng=0)
    assert race["forgets"].interval()[1][-1] < race["mean"].interval()[0][-1]


def test_threads_do_not_change_the_result():
    results = []
    for count in (1, 3):
        with using_threads(count):
            results.append(bandits.play(TESTBED, bandits.Thompson(), steps=50, runs=99, rng=5))
    assert np.array_equal(results[0].regret, results[1].regret)


def test_a_race_prints_plots_and_saves(tmp_path):
    race = bandits.race(TWO, RULES[:2], steps=50, runs=10, rng=0)
    octl.save(race, tmp_path / "race.octl")
    for copy in (octl.load(tmp_path / "race.octl"), pickle.loads(pickle.dumps(race))):
        assert repr(copy) == repr(race)
    assert race.plot().get_legend().get_texts()[-1].get_text() == "Lai–Robbins, 2.25 ln t"
    assert race["UCB1()"].plot(curve="optimal").lines[0].get_ydata().max() <= 1


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: bandits.Bernoulli([90, 80]), "arm 0 has 90"),
        (lambda: bandits.Gaussian(10), "two or more arms"),
        (lambda: bandits.EpsilonGreedy(10), "at most 1"),
        (lambda: bandits.play([0.9, 0.8], bandits.UCB1()), "Bernoulli"),
        (lambda: bandits.play(TWO, bandits.UCB1), r"UCB1\(\)"),
        (lambda: bandits.play(TWO, lambda mean: mean), "Did you mean `means`"),
        (lambda: bandits.play(TWO, lambda means: means.argmax()), "axis=1"),
        (lambda: bandits.play(TWO, lambda t: t), "outside 0 to 1"),
        (lambda: bandits.play(TWO, lambda means: means[0]), "shape"),
    ],
)
def test_mistakes_are_named(call, message):
    with pytest.raises(octl.ModelError, match=message):
        call()


def test_thompson_draws_from_the_conjugate_normal_posterior():
    # With a prior N(2, 2²), the first pull is of either arm, and the second depends on its reward.
    arms, runs = bandits.Gaussian([0, -1], sd=2), 40_000
    result = bandits.play(arms, bandits.Thompson((2, 2)), steps=2, runs=runs, rng=0)
    # The pulled arm's draw less the other's has mean (μ − 2)/2 and variance 1 + 2 + 4.
    again = stats.norm.cdf((arms.means - 2) / 2 / np.sqrt(7)).mean()
    assert np.mean(result.counts.max(axis=1) == 2) == pytest.approx(again, abs=2 / np.sqrt(runs))


def test_the_interval_is_students():
    result = bandits.play(TWO, bandits.UCB1(), steps=50, runs=8, rng=0)
    expected = stats.ttest_1samp(result.final, 0).confidence_interval(0.9)
    assert np.array(result.interval(0.9))[:, -1] == pytest.approx(expected)
