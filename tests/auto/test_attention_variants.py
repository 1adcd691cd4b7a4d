"""A seeded slice of the attention variants, through the rules."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import looptir as lt
from tests.support.attention import Variant, check_values, draw, error_of, results_of
from tests.support.fuzz.attention import check, outcome_of, target_for, workspace_counts

SMALL = Variant(queries=8, keys=40, size=4, value_size=4)


@pytest.mark.parametrize("seed", [1, 2, 7, 8])
def test_variants_on_the_simulator(seed):
    check(draw(seed), target_for(seed, "cuda-sim"))


@pytest.mark.parametrize("seed", [3, 6, 15])
def test_variants_on_the_cpu(seed):
    check(draw(seed), "c")


@pytest.mark.gpu
@pytest.mark.parametrize("seed", range(32))
def test_variants_on_the_gpu(seed):
    variant = draw(seed)
    outcome = outcome_of(variant, "cuda")
    assert outcome.fused
    assert outcome.tensor_cores == (variant.dtype != "float32")


@pytest.mark.parametrize("seed", range(0, 48, 3))
def test_each_spelling_means_its_reference(seed):
    big = draw(seed)
    queries = 9 if big.queries == big.keys else min(big.queries, 5)
    sizes = {"size": 4, "value_size": 4 if big.size == big.value_size else 2}
    variant = replace(big, queries=queries, keys=9, span=min(big.span, 3), **sizes)
    arguments = variant.arguments()
    exact = variant.exact(arguments)
    results = results_of(partial(lt.interpret, variant.func), variant, arguments, exact)
    assert all(error_of(*pair) < 0.01 for pair in zip(results, exact, strict=True))


@pytest.mark.parametrize("fault", [np.nan, 0.02])
def test_one_wrong_element_is_noticed(fault):
    def call(*arrays):
        lt.interpret(SMALL.func, *arrays)
        arrays[-1].flat[5] += fault

    with pytest.raises(AssertionError, match="O has an error"):
        check_values(SMALL, call)


@pytest.mark.parametrize("symbolic", [False, True])
def test_stored_scores_are_noticed(symbolic):
    variant = replace(SMALL, queries=600, keys=700, symbolic=symbolic)
    assert 1 in workspace_counts(variant, lt.lower(variant.func, "c"))
