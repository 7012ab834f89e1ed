import numpy as np
import pytest
import torch
import transformers
from support import hf
from torch.utils.flop_counter import FlopCounterMode

from halfstep.spec.architecture import read_architecture, write_architecture
from halfstep.spec.counts import parameter_count, peak_tflops, training_flops
from halfstep.spec.presets import PRESETS
from halfstep.spec.weights import weight_table

# As the models' releases state them.
EXACT = {
    "llama-2-7b": 6_738_415_616,
    "llama-2-13b": 13_015_864_320,
    "llama-2-70b": 68_976_648_192,
    "llama-3-8b": 8_030_261_248,
    "llama-3-70b": 70_553_706_496,
    "llama-3.1-8b": 8_030_261_248,
    "llama-3.1-70b": 70_553_706_496,
    "llama-3.1-405b": 405_853_388_800,
    "llama-3.2-1b": 1_235_814_400,
    "llama-3.2-3b": 3_212_749_824,
    "llama-3.3-70b": 70_553_706_496,
    "mistral-7b-v0.1": 7_241_732_096,
    "mistral-7b": 7_248_023_552,
    "mistral-nemo-12b": 12_247_782_400,
    "mistral-small-24b": 23_572_403_200,
    "qwen2.5-0.5b": 494_032_768,
    "qwen2.5-1.5b": 1_543_714_304,
    "qwen2.5-3b": 3_085_938_688,
    "qwen2.5-7b": 7_615_616_512,
    "qwen2.5-14b": 14_770_033_664,
    "qwen2.5-32b": 32_763_876_352,
    "qwen2.5-72b": 72_706_203_648,
    "qwen3-0.6b": 596_049_920,
    "qwen3-1.7b": 1_720_574_976,
    "qwen3-4b": 4_022_468_096,
    "qwen3-8b": 8_190_735_360,
    "qwen3-14b": 14_768_307_200,
    "qwen3-32b": 32_762_123_264,
}


def spec_of(name, **overrides):
    return read_architecture(PRESETS[name], name, overrides).spec()


def test_presets_have_their_released_sizes():
    assert {name: parameter_count(spec_of(name)) for name in EXACT} == EXACT
    assert parameter_count(spec_of("small")) == pytest.approx(125e6, rel=0.02)


@pytest.mark.parametrize("name", PRESETS)
def test_transformers_builds_the_same_tensors_from_a_preset(name):
    architecture = read_architecture(PRESETS[name], name, {"num_hidden_layers": 2})
    with torch.device("meta"):
        config = transformers.AutoConfig.for_model(**write_architecture(architecture))
        theirs = transformers.AutoModelForCausalLM.from_config(config)
    table = weight_table(architecture.spec())
    ours = {part: (rows, *weight.columns) for weight in table for part, rows in weight.parts.items()}
    assert ours == {part: tuple(weight.shape) for part, weight in theirs.named_parameters()}


@pytest.mark.parametrize("name", ["llama-2", "llama-3", "qwen3"])
def test_flops_are_what_a_counter_sees(name, tmp_path):
    theirs, lengths = hf.saved_model(name, tmp_path), [40, 7]
    theirs.set_attn_implementation("eager")
    with FlopCounterMode(display=False) as counter:
        hf.summed_loss(theirs, [np.arange(length + 1) for length in lengths]).backward()
    counted = counter.get_flop_counts()["Global"]
    # Eager attention computes the masked half too. The bound leaves room for RoPE's outer product.
    expected = counted[torch.ops.aten.mm] + counted[torch.ops.aten.bmm] / 2
    spec = read_architecture(theirs.config.to_dict(), name).spec()
    assert training_flops(spec, lengths) == pytest.approx(expected, rel=1e-4)


def test_a_window_counts_only_the_pairs_inside_it():
    def flops(window):
        return training_flops(spec_of("tiny", model_type="mistral", sliding_window=window), [1000, 50])

    outside = np.tril(np.ones((1000, 1000)), -100).sum()
    assert flops(None) - flops(100) == pytest.approx(4 * 6 * 2 * 128 * outside, rel=2e-3)


def test_only_a_whole_known_name_has_a_peak():
    assert peak_tflops("NVIDIA H100 80GB HBM3") == 989
    assert [peak_tflops(name) for name in ("cpu", "NVIDIA H100 80GB HBM3 MIG 1g.10gb", "NVIDIA H1000")] == [None] * 3
