import pytest

from profiler_kit.measure.policies.largest_batch import CEILING, largest, next_size


@pytest.mark.parametrize("limit", [0, 1, 31, 32, 33, 1000, 10**9])
def test_the_search_ends_just_under_the_limit_in_few_tries(limit):
    fits = {}
    while size := next_size(fits, 32):
        fits[size] = size <= limit
    assert 0.98 * min(limit, CEILING) <= largest(fits) <= limit and len(fits) <= 16
