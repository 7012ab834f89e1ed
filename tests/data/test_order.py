import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfstep.data.corpus import Spans, hold_out
from halfstep.data.order import Stream, choose_source, permute, random_words, validation_rows

seeded = settings(derandomize=True, deadline=None, max_examples=60, database=None)
lengths = st.lists(st.integers(2, 60), min_size=1, max_size=12)
keys = st.integers(0, 2**64 - 1)


def spans_of(lengths):
    return Spans.between(np.cumsum([0, *lengths]), has_eod=True)


def inputs(pieces):
    """(position, whether its label ends a document) of every pair."""
    return [(start + i, has_eod and i == pairs - 1) for start, pairs, has_eod in pieces for i in range(pairs)]


def all_inputs(spans):
    return inputs(zip(spans.starts, spans.pairs, spans.has_eod, strict=True))


@seeded
@given(st.integers(1, 300), keys)
def test_permute_is_a_permutation(size, key):
    assert sorted(permute(index, size, key) for index in range(size)) == list(range(size))


def test_the_order_is_frozen():
    """A change here breaks the resume of existing runs: raise ORDER_VERSION with it."""
    assert [permute(index, 8, 1) for index in range(8)] == [3, 7, 4, 2, 5, 0, 1, 6]
    assert np.argsort(random_words(1, 8)).tolist() == [0, 6, 7, 4, 2, 5, 1, 3]


@seeded
@given(lengths, st.integers(1, 40), keys)
def test_every_pair_comes_once_an_epoch_in_full_rows(lengths, seq_len, key):
    spans = spans_of(lengths)
    stream, epoch = Stream(spans, seq_len), spans.count_pairs()
    rows = [inputs(stream.row(key, row)) for row in range(3 * epoch // seq_len + 1)]
    assert {len(row) for row in rows} == {seq_len}
    flat = [pair for row in rows for pair in row]
    for start in range(0, 3 * epoch, epoch):
        assert sorted(flat[start : start + epoch]) == all_inputs(spans)


@seeded
@given(lengths, st.integers(1, 40))
def test_validation_splits_only_documents_longer_than_a_row(lengths, seq_len):
    rows = list(validation_rows(spans_of(lengths), seq_len))
    pieces = [piece for row in rows for piece in row]
    assert all(0 < len(inputs(row)) <= seq_len for row in rows)
    assert sorted(inputs(pieces)) == all_inputs(spans_of(lengths))
    assert len(pieces) == sum(-(-(length - 1) // seq_len) for length in lengths)


@seeded
@given(lengths, st.floats(0, 1))
def test_the_split_loses_and_shares_no_pair(lengths, fraction):
    spans = spans_of([3, *lengths])
    wanted = 1 + int(fraction * (spans.count_pairs() - 2))
    train, valid = hold_out(spans, wanted)
    assert sorted(all_inputs(train) + all_inputs(valid)) == all_inputs(spans)
    assert wanted <= valid.count_pairs() <= wanted * 1.1
    assert train.count_pairs() > 0


@pytest.mark.parametrize("weights", [[1], [3, 1], [1, 1, 1], [1, 997], [5, 1, 30, 2, 11, 7, 1]])
def test_a_mix_is_close_to_exact_over_any_window(weights):
    counts, errors = [0] * len(weights), []
    for row in range(2000):
        source, earlier = choose_source(row, weights)
        assert earlier == counts[source]
        counts[source] += 1
        errors.append(np.array(counts) - (row + 1) * np.array(weights) / sum(weights))
    assert np.ptp(errors, axis=0).max() < 2
