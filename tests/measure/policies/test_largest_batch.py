import pytest

from profiler_kit.measure.policies.largest_batch import CEILING, largest, next_prediction, next_size


@pytest.mark.parametrize("limit", [0, 1, 31, 32, 33, 1000, 10**9])
def test_the_search_ends_just_under_the_limit_in_few_tries(limit):
    fits = {}
    while size := next_size(fits, 32):
        fits[size] = size <= limit
    assert 0.98 * min(limit, CEILING) <= largest(fits) <= limit and len(fits) <= 16


@pytest.mark.parametrize("limit", [930, 1000, 1100])
def test_a_good_prediction_saves_tries(limit):
    fits = {}
    while size := next_size(fits, 1000, predicted=True):
        fits[size] = size <= limit
    assert 0.98 * limit <= largest(fits) <= limit and len(fits) <= 6


@pytest.mark.parametrize("start", [1, 2, 32])
@pytest.mark.parametrize("room", [900, 1000, 1010, 5000, 10**6])
@pytest.mark.parametrize("square", [0, 1])
def test_predictions_find_the_largest_batch_even_where_the_peak_moves_to_another_operator(start, room, square):
    def at(size):
        return [100 + 70 * size + square * size**2 // 100, 1000 + size]

    levels = {}
    while size := next_prediction(levels, room, start):
        levels[size] = at(size)
    truth = largest({size: max(at(size)) <= room for size in range(1, 20_000)})
    assert largest({size: max(each) <= room for size, each in levels.items()}) == pytest.approx(
        truth, rel=0.01 * square
    )
    assert square or len(levels) <= 3
