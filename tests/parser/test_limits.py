import pytest

import looptir as lt
from tests.support.oversized import CASES, read, unrolled


@pytest.mark.parametrize("name", CASES)
def test_past_a_limit_comes_a_refusal(name):
    attempt, message = CASES[name]
    with pytest.raises(lt.LooptirError, match=message):
        attempt()


def test_the_limit_on_unrolling_names_the_innermost_loop_past_it():
    with pytest.raises(lt.BuildError, match="unrolling i1 gives 65,792 statements"):
        unrolled(2, 257, 256)


def test_unrolled_loops_count_one_nest_at_a_time():
    nest = ["for i in T.unroll(65536):", "    A[0] = A[0] * 3 + i"]
    assert lt.lower(read(*nest, *nest), "c").script().count("unroll") == 2
