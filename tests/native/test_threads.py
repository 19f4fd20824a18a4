import time

import pytest

from octl.native import get_threads, parallel, set_threads, using_threads


def test_results_keep_their_order_and_nested_work_runs_alone():
    with using_threads(3):
        found = parallel(lambda i: (i, get_threads()), range(50))
    assert found == [(i, 1) for i in range(50)]


def test_an_interrupt_abandons_the_remaining_tasks():
    done = []

    def work(i):
        if i == 3:
            raise KeyboardInterrupt
        time.sleep(0.002)
        done.append(i)

    with using_threads(2), pytest.raises(KeyboardInterrupt):
        parallel(work, range(5000))
    assert len(done) < 2500


@pytest.mark.parametrize("count", [0, -1, 1.5, "2"])
def test_a_bad_count_is_refused(count):
    with pytest.raises(ValueError, match="whole number"):
        set_threads(count)
