import numpy as np
import pytest

from halfstep.models.decoder import Decoder
from halfstep.models.load import initialize
from halfstep.spec import init
from halfstep.spec.architecture import read_architecture
from halfstep.spec.presets import PRESETS

COUNT = 2**18


def test_torch_fills_with_the_references_bits(dirty_memory):
    # The embedding spans several chunks.
    overrides = {"model_type": "qwen3", "attention_bias": True, "vocab_size": 2500, "initializer_range": 0.05}
    model = Decoder(read_architecture(PRESETS["tiny"], "tiny", overrides).spec(), dtype=None)
    initialize(model, seed=7)
    for name, weight in model.state_dict().items():
        constant = np.full(weight.numel(), "norm" in name, np.float32)
        expected = init.normal(7, name, 0.05, 0, weight.numel()) if weight.dim() > 1 else constant
        assert weight.numpy().tobytes() == expected.tobytes(), name


@pytest.mark.parametrize("origin", [0, 2**30 - 70_000, 2**33 - 70_000])
def test_any_slice_can_be_made_alone(origin):
    whole = init.normal(1, "w", 1, origin, origin + 140_000)
    for start, stop in [(0, 1), (3, 3), (65_000, 66_000), (69_999, 70_001), (70_000, 140_000)]:
        assert np.array_equal(init.normal(1, "w", 1, origin + start, origin + stop), whole[start:stop])


def test_values_are_close_to_normal_and_unrelated_to_their_neighbours():
    values = init.normal(0, "w", 0.02, 0, COUNT).astype(np.float64) / 0.02
    assert [np.mean(values**power) for power in (1, 2, 3, 4)] == pytest.approx([0, 1, 0, 2.7], abs=0.03)
    assert 3 < np.abs(values).max() < 3.5
    for lag in (1, 2, 128, 4096):
        assert abs(np.mean(values[lag:] * values[:-lag])) < 0.01


@pytest.mark.parametrize(("seed", "name", "start"), [(1, "w", 0), (0, "v", 0), (0, "w", 2**30), (0, "w", 2**32)])
def test_other_seeds_names_and_places_give_unrelated_values(seed, name, start):
    other = init.normal(seed, name, 1, start, start + COUNT)
    assert abs(np.mean(init.normal(0, "w", 1, 0, COUNT) * other)) < 0.01
