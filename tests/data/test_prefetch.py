import itertools
import threading

import pytest

from halfstep.data.prefetch import prefetch


def test_items_keep_their_order_even_if_falsy():
    assert list(prefetch(iter([0, None, [], 3]))) == [0, None, [], 3]


def test_the_next_item_is_made_while_the_consumer_holds_one():
    made = threading.Event()

    def items():
        yield 1
        made.set()
        yield 2

    ahead = prefetch(items(), depth=1)
    assert next(ahead) == 1
    assert made.wait(60)
    ahead.close()


def test_an_error_comes_after_the_items_before_it():
    ahead = prefetch(1 // number for number in (1, 1, 0, 1))
    assert [next(ahead), next(ahead)] == [1, 1]
    with pytest.raises(ZeroDivisionError):
        next(ahead)


def test_closing_stops_the_thread_within_the_depth():
    before, numbers = set(threading.enumerate()), itertools.count()
    ahead = prefetch(numbers, depth=3)
    assert next(ahead) == 0
    ahead.close()
    assert set(threading.enumerate()) <= before
    assert next(numbers) <= 4
