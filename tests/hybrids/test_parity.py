"""Each family against transformers, which runs every document alone."""

import numpy as np
import pytest
import torch
from hybrids import cases
from support import hf
from support.numerics import DEVICE, relative_error

import halfstep
from halfstep.data.batch import pack
from halfstep.models.decoder import Decoder
from halfstep.models.generate import generate
from halfstep.models.load import fill, load_for_inference
from halfstep.nn.mixer import Documents
from halfstep.ops import backends
from halfstep.ops.loss import Objective, backward_cross_entropy
from halfstep.runs.source import find_model
from halfstep.spec.config import ModelConfig
from halfstep.spec.counts import parameter_count
from halfstep.training.inference import forward

pytestmark = pytest.mark.usefixtures("dirty_memory")
PACKED, WHOLE, SHORT = [[20, 2, 72], [40, 5, 3]], [[97], [97]], [[20, 2, 14]]
TOLERANCE = 1e-4  # transformers keeps states, gates and scores in FP32, whatever its weights are


def errors(name, folder, lengths, backend="auto", recompute="none", device="cpu", dtype=torch.float32):
    """Of the loss, and of the gradient of each trained parameter."""
    theirs = cases.saved_model(name, folder / "model")
    draw = np.random.default_rng(0)
    rows = [[draw.integers(cases.VOCABULARY, size=length) for length in row] for row in lengths]
    expected = hf.summed_loss(theirs, [document for row in rows for document in row])
    expected.backward()

    source = find_model(ModelConfig(source=str(folder / "model")))
    with torch.device(device):
        ours = Decoder(source.spec, dtype, backend, recompute)
    fill(ours, source, seed=0)
    trained = {key: one for key, one in ours.named_parameters() if one.requires_grad}
    ours.stage(set(trained.values()))
    hidden, labels = forward(ours, pack(rows, max(map(sum, lengths)) - (len(lengths[0]) == 1)))
    loss = backward_cross_entropy(hidden, ours.output.for_gemm(dtype), labels, 1.0, Objective(), backend)

    # Their gradients take the way of their weights into our layout, which the loss vouches for.
    for parameter in theirs.parameters():
        parameter.data = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
    theirs.save_pretrained(folder / "gradients")
    gradients = dict(halfstep.load_model(folder / "gradients").named_parameters())
    assert not [key for key in gradients.keys() - trained.keys() if gradients[key].any()]
    # A gradient that is zero but for rounding is held against those of the others.
    floor = 1e-3 * float(np.median([float(one.detach().norm()) for one in gradients.values()]))
    distances = {key: (one.grad.cpu() - gradients[key]).norm() for key, one in trained.items()}
    found = {key: float((one / gradients[key].norm().clamp(min=floor)).detach()) for key, one in distances.items()}
    return found | {"loss": relative_error(loss, expected)}


def assert_close(found):
    assert not {key: error for key, error in found.items() if not error < TOLERANCE}


@cases.each(in_transformers=True)
def test_loss_and_every_gradient_of_packed_rows(name, tmp_path):
    assert_close(errors(name, tmp_path, PACKED))


@cases.each(in_transformers=True, sweep=True)
@pytest.mark.parametrize(("lengths", "recompute"), [(WHOLE, "none"), (PACKED, "selective"), (PACKED, "full")])
def test_whole_rows_and_recompute(name, lengths, recompute, tmp_path):
    assert_close(errors(name, tmp_path, lengths, recompute=recompute))


def test_short_documents_of_sparse_latent_attention_take_the_masked_form(tmp_path):
    backends.forget()
    assert_close(errors("deepseek_v32", tmp_path, [[20, 2, 14], [9, 18]]))
    assert "nearby_attention" in backends.used and "indexed_attention" not in backends.used


@pytest.mark.kernel
@cases.each(in_transformers=True, sweep=True)
def test_the_kernels_in_fp32(name, tmp_path):
    backends.forget()
    found = errors(name, tmp_path, SHORT, "auto" if DEVICE == "cuda" else "triton", device=DEVICE)
    if "triton-fla" in backends.used.get("delta_rule", ()):
        # fla-core finds the decay's gradient as a running sum of terms that cancel. It is off by up to 1.1e-4 here.
        decays = [found.pop(key) for key in list(found) if key.endswith((".a_log", ".dt_bias"))]
        assert np.max(decays) < 5 * TOLERANCE
    assert_close(found)


@pytest.mark.gpu
@cases.each(in_transformers=True)
def test_the_tuned_path_is_about_as_close_as_plain_bf16(name, tmp_path):
    """Rounding flips some choices of keys and experts, so the typical tensor counts, and not the worst."""

    def typical(backend):
        torch.manual_seed(0)
        backends.forget()
        return np.median([*errors(name, tmp_path, PACKED, backend, device=DEVICE, dtype=torch.bfloat16).values()])

    plain = typical("reference")
    assert typical("auto") < 2 * plain
    assert not any("reference" in names for names in backends.used.values())


@pytest.mark.sweep
@cases.each(in_transformers=True)
@torch.no_grad()
def test_a_cache_gives_the_logits_of_one_pass(name, tmp_path):
    theirs, tokens = cases.saved_model(name, tmp_path), torch.randint(cases.VOCABULARY, (27,))
    expected = theirs(tokens[None]).logits[0]
    ours = halfstep.load_model(tmp_path, device=DEVICE, dtype="fp32")
    own = sum(one.numel() for key, one in theirs.named_parameters() if not cases.of_another_tower(key))
    assert parameter_count(ours.spec) == own
    for prompt in (1, 14):
        caches, hidden = ours.new_caches(len(tokens)), []
        for positions in torch.arange(len(tokens), device=DEVICE).split([prompt, *[1] * (len(tokens) - prompt)]):
            hidden.append(ours(tokens.to(DEVICE)[positions], Documents(positions, None, len(positions)), caches))
        torch.testing.assert_close(ours.logits(torch.cat(hidden)).cpu(), expected, rtol=3e-4, atol=3e-4)


@cases.each()
def test_a_random_start_generates_in_bf16(name, tmp_path):
    source = find_model(ModelConfig(source=cases.config_folder(name, tmp_path)))
    served = load_for_inference(source, 0, torch.device("cpu"), torch.bfloat16, "auto")
    assert all(tensor.isfinite().all() for tensor in (*served.parameters(), *served.buffers()))
    assert len(generate(served, [5, 9, 33], 6, 1.0, stop=(), vocab_size=cases.VOCABULARY, seed=0)) == 6
