import copy
from itertools import product

import pytest
import torch
import transformers
from compat.definitions import assert_close, ints
from support.hf import SIZES
from support.numerics import DEVICE, relative_error
from transformers import masking_utils

from halfstep.compat.transformers import Layout, halfstep_mask
from halfstep.ops import backends

ALTERNATING = {"head_dim": 16, "sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]}
MODELS = {
    "llama": {},
    "mistral": {"sliding_window": 4},
    "gemma2": ALTERNATING | {"attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": ALTERNATING | {"num_local_experts": 2, "num_experts_per_tok": 2, "max_position_embeddings": 131072},
}
MASKS = {
    "full": ["111111111111", "111111111111"],
    "left": ["000011111111", "111111111111"],
    "right": ["111111110000", "111111111110"],
    "holes": ["011101111111", "110011111101"],
}


def pair(name, auto=transformers.AutoModelForCausalLM, **changes):
    """One model under `halfstep` and under `eager`."""
    options = SIZES | MODELS.get(name, {}) | {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2} | changes
    config = transformers.AutoConfig.for_model(name, **options)
    ours, eager = (auto.from_config(copy.deepcopy(config), attn_implementation=kind) for kind in ("halfstep", "eager"))
    with torch.no_grad():
        for parameter in eager.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.15)
    ours.load_state_dict(eager.state_dict())
    return ours.to(DEVICE).eval(), eager.to(DEVICE).eval()


def tokens():
    return torch.randint(3, 96, (2, 12), device=DEVICE)


def mask(name):
    return torch.tensor([[int(digit) for digit in row] for row in MASKS[name]], device=DEVICE)


def assert_same_with_gradients(ours, eager, actual, expected):
    upstream = torch.randn_like(expected)
    actual.backward(upstream)
    expected.backward(upstream)
    assert relative_error(actual, expected) < 2e-5
    for (name, a), b in zip(ours.named_parameters(), eager.parameters(), strict=True):
        assert (a.grad is None) == (b.grad is None), name
        if b.grad is not None and b.grad.norm() > 1e-4:  # a key's bias has no gradient but rounding
            assert relative_error(a.grad, b.grad) < 2e-4, name


@pytest.mark.parametrize("padding", MASKS)
@pytest.mark.parametrize("name", MODELS)
def test_padded_rows(name, padding):
    models, ids, real = pair(name), tokens(), mask(padding)
    backends.forget()
    assert_same_with_gradients(*models, *(model(ids, real).logits[real.bool()] for model in models))
    assert "attention" in backends.used


@pytest.mark.parametrize(
    ("name", "told"),
    [*product(MODELS, ["positions", "positions and a cache", "boundaries"]), ("llama", "boundaries and a mask")],
)
def test_packed_documents_do_not_see_one_another(name, told):
    (ours, eager), ids, lengths = pair(name), tokens(), [5, 7, 1, 11]
    options = {"position_ids": torch.cat([torch.arange(n, device=DEVICE) for n in lengths]).view(2, 12)}
    options["use_cache"] = told != "positions"
    if told.startswith("boundaries"):
        options |= dict.fromkeys(("cu_seq_lens_q", "cu_seq_lens_k"), ints(0, 5, 12, 13, 24))
        options["attention_mask"] = torch.ones_like(ids)
    if told == "boundaries and a mask":
        options["attention_mask"] = torch.ones(2, 1, 12, 12, dtype=torch.bool, device=DEVICE).tril()
    expected = torch.cat([eager(document[None]).logits[0] for document in ids.flatten().split(lengths)])
    assert_same_with_gradients(ours, eager, ours(ids, **options).logits.flatten(0, 1), expected)


@pytest.mark.parametrize(("padding", "cache"), [("full", None), ("left", None), ("holes", None), ("left", "static")])
@pytest.mark.parametrize("name", MODELS)
def test_generation(name, padding, cache):
    models, ids = pair(name), tokens()
    options = {"max_new_tokens": 6, "do_sample": False, "output_logits": True, "return_dict_in_generate": True}
    options |= {"attention_mask": mask(padding), "cache_implementation": cache, "disable_compile": True}
    backends.forget()
    actual, expected = (model.generate(ids, **options, eos_token_id=None) for model in models)
    assert torch.equal(actual.sequences, expected.sequences)
    assert_close(torch.stack(actual.logits), torch.stack(expected.logits), 1e-4)
    assert "decode_attention" in backends.used or cache or padding == "holes"


@pytest.mark.parametrize("padding", ["full", "right"])
@pytest.mark.parametrize("name", ["bert", "modernbert", "t5"])
def test_encoders_and_cross_attention(name, padding):
    changes = {"modernbert": {"local_attention": 4}, "t5": {"d_kv": 16, "d_ff": 32, "num_decoder_layers": 1}}
    models, ids, real = pair(name, transformers.AutoModel, **changes.get(name, {})), tokens(), mask(padding)
    options = {"decoder_input_ids": tokens()} if name == "t5" else {}
    assert_same_with_gradients(*models, *(model(ids, real, **options)[0][real.bool()] for model in models))


def test_dropout_acts_in_training_alone_and_follows_the_seed():
    (ours, eager), ids = pair("llama", attention_dropout=0.5), tokens()
    assert_close(ours(ids).logits, eager(ids).logits, 1e-4)
    runs = []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append(ours.train()(ids).logits)
    assert torch.equal(runs[0], runs[1]) and relative_error(runs[0], runs[2]) > 0.1


def test_autocast():
    (ours, eager), ids = pair("llama"), tokens()
    with torch.autocast(DEVICE, torch.bfloat16):
        actual = ours(ids).logits
    assert relative_error(actual, eager(ids).logits) < 0.05


def test_compiled():
    (ours, eager), ids, real = pair("mistral", num_hidden_layers=1), tokens(), mask("left")
    actual = torch.compile(ours, fullgraph=True, backend="eager")(ids, real, use_cache=False).logits
    assert_close(actual[real.bool()], eager(ids, real).logits[real.bool()], 1e-4)


def test_the_usual_masks_are_never_built_and_others_are():
    sizes = {"batch_size": 2, "q_length": 12, "kv_length": 12, "device": DEVICE}
    window = masking_utils.sliding_window_causal_mask_function(4)
    layout = halfstep_mask(**sizes, mask_function=window, attention_mask=mask("left").bool())
    assert (layout.left, layout.right, layout.cu_seqlens.tolist(), layout.bias) == (3, 0, [0, 4, 12, 24], None)
    assert layout.to("meta").cu_seqlens.is_meta
    documents = masking_utils.packed_sequence_mask_function(mask("left"))
    assert isinstance(halfstep_mask(**sizes, mask_function=masking_utils.and_masks(window, documents)), Layout)
    prefix = masking_utils.or_masks(window, lambda batch, head, query, key: key < 2)
    assert (halfstep_mask(**sizes, mask_function=prefix)[0, 0, -1] == 0).tolist() == [True] * 2 + [False] * 6 + [
        True
    ] * 4


def test_attention_weights_are_refused():
    with pytest.raises(ValueError, match="cannot honour output_attentions"):
        pair("llama")[0](tokens(), output_attentions=True)
