import pytest

from halfstep.spec.config import OptimConfig
from halfstep.spec.schedule import Schedule


def rates(steps, **keys):
    schedule = Schedule.of(OptimConfig(**keys), steps)
    return [schedule.rate(step) for step in range(1, steps + 1)]


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"schedule": "constant"}, [5, 10, 10, 10, 10, 10]),
        ({"schedule": "linear"}, [5, 10, 8, 6, 4, 2]),
        ({"schedule": "cosine"}, [5, 10, 6 + 8**0.5, 6, 6 - 8**0.5, 2]),
        ({"schedule": "wsd", "decay_steps": 2}, [5, 10, 10, 10, 6, 2]),
        ({"schedule": "wsd", "decay_steps": 99}, [5, 10, 8, 6, 4, 2]),
    ],
)
def test_each_shape(keys, expected):
    assert rates(6, lr=10, min_lr=2, warmup_steps=2, **keys) == pytest.approx(expected)


def test_unset_values_follow_from_the_steps_and_the_rate():
    values = rates(100, lr=10, schedule="wsd")
    assert values[:6] == pytest.approx([2, 4, 6, 8, 10, 10])
    assert [values[79], values[80], values[99]] == pytest.approx([10, 9.55, 1])
    assert Schedule.of(OptimConfig(), 10**6).warmup == 2000


@pytest.mark.parametrize("shape", ["cosine", "linear", "constant", "wsd"])
def test_the_edges(shape):
    assert rates(1, lr=10, min_lr=0, schedule=shape) == [10]
    assert rates(3, lr=0, schedule=shape) == [0, 0, 0]
    assert rates(2, lr=10, warmup_steps=5, schedule=shape) == [2, 4]
