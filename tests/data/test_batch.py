import numpy as np
import pytest

from halfstep.data.batch import IGNORE, pack


def test_pieces_do_not_predict_one_another_and_padding_is_its_own_piece():
    batch = pack([[np.array([1, 2, 3]), np.array([4, 5, 6])], [np.array([7, 8])], []], 4)
    assert batch.tokens.tolist() == [1, 2, 4, 5, 7] + [0] * 7
    assert batch.labels.tolist() == [2, 3, 5, 6, 8] + [IGNORE] * 7
    assert batch.positions.tolist() == [0, 1, 0, 1, 0, 0, 1, 2, 0, 1, 2, 3]
    assert batch.cu_seqlens.tolist() == [0, 2, 4, 5, 8, 12, 12, 12, 12]
    assert (batch.longest, batch.seq_len, batch.supervised, batch.whole_rows) == (4, 4, 5, False)
    arrays = batch.tokens, batch.labels, batch.positions, batch.cu_seqlens
    assert [array.dtype for array in arrays] == [np.int64, np.int64, np.int32, np.int32]


def test_whole_rows_ignore_pieces_that_give_no_pair():
    batch = pack([[np.arange(4)], [np.arange(1), np.arange(4)], [np.arange(4), np.arange(0)]], 3)
    assert batch.whole_rows
    assert batch.cu_seqlens.tolist() == [0, 3, 6, 9, 9]


def test_given_labels_replace_the_next_tokens():
    batch = pack([[np.array([1, 2, 3])]], 2, labels=[[np.array([IGNORE, 3])]])
    assert (batch.labels.tolist(), batch.supervised) == ([IGNORE, 3], 1)


def test_an_overfull_row_and_an_empty_batch_are_refused():
    with pytest.raises(ValueError, match="row 1 holds more than 3"):
        pack([[], [np.arange(3), np.arange(3)]], 3)
    with pytest.raises(ValueError, match="0 rows"):
        pack([], 3)


def test_only_padding_is_not_real_and_targets_stay_in_their_piece():
    pieces, labels = [np.arange(4), np.arange(3)], [np.array([1, 2, IGNORE]), np.array([1, 2])]
    batch = pack([pieces, []], 6, labels=[labels, []])
    assert batch.real.tolist() == [True] * 5 + [False] * 7
    assert [batch.targets(depth) for depth in range(3)] == [4, 2, 0]
    assert pack([pieces], 5, labels=[labels]).real is None
