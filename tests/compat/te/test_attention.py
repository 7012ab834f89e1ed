import pytest
import torch
from compat.te import oracles as oracle
from compat.te.oracles import assert_follows, bounds, shaken, within
from support.numerics import DEVICE, assert_matches, randn, relative_error

from halfstep.compat import te
from halfstep.compat.te.cross_entropy import token_losses
from halfstep.ops.loss import Objective


def each(function, *batches):
    return torch.stack([function(*rows) for rows in zip(*batches, strict=True)])


def qkv(queries, keys, batch=(2,), dtype=torch.float32):
    return (
        randn(*batch, queries, 6, 8, dtype=dtype),
        randn(*batch, keys, 2, 8, dtype=dtype),
        randn(*batch, keys, 2, 4, dtype=dtype),
    )


def in_layout(layout, function):
    """The same function of batch-first tensors."""
    if layout == "bshd":
        return function
    return lambda *tensors: function(*(x.transpose(0, 1) for x in tensors)).transpose(0, 1)


@pytest.mark.parametrize("layout", ["sbhd", "bshd"])
@pytest.mark.parametrize("lengths", [(6, 6), (4, 7), (7, 4)])
@pytest.mark.parametrize(
    ("mask_type", "window"),
    [("causal", None), ("causal", (2, 0)), ("causal_bottom_right", (2, 0)), ("no_mask", None), ("no_mask", (1, 2))],
)
def test_masks_and_windows(layout, lengths, mask_type, window):
    layer = te.DotProductAttention(6, (8, 4), 2, qkv_format=layout)
    call = in_layout(layout, lambda *x: layer(*x, attn_mask_type=mask_type, window_size=window))
    expected = lambda _, *x: each(lambda *rows: oracle.attend(*rows, mask_type, window or (-1, -1)), *x)  # noqa: E731
    assert_follows(layer, call, expected, *qkv(*lengths))


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "padding_causal_bottom_right"])
@pytest.mark.parametrize("given", ["masks", "lengths"])
def test_padded_batches_with_a_bias(mask_type, given):
    used = [[1, 1, 1, 0, 0], [1, 1, 1, 1, 1]], [[1, 1, 1, 1, 1, 0], [1, 1, 1, 0, 0, 0]]
    if given == "masks":
        used = [[0, 1, 1, 0, 1], [1, 1, 1, 1, 1]], [[0, 1, 1, 1, 1, 1], [1, 0, 1, 1, 0, 0]]
    used_q, used_k = (torch.tensor(rows).bool() for rows in used)
    padding = {"attention_mask": tuple(~rows[:, None, None].to(DEVICE) for rows in (used_q, used_k))}
    if given == "lengths":
        padding = {"cu_seqlens_q": bounds(3, 5), "cu_seqlens_kv": bounds(5, 3)}
    layer = te.DotProductAttention(6, (8, 4), 2, attn_mask_type=mask_type, attention_type="cross")

    def call(q, k, v, bias):
        k, v = (x.masked_fill(~used_k[..., None, None].to(DEVICE), torch.nan) for x in (k, v))
        options = {"core_attention_bias_type": "post_scale_bias", "core_attention_bias": bias, **padding}
        return in_layout("sbhd", lambda *x: layer(*x, **options))(q, k, v)

    def expected(_, q, k, v, bias):
        def one(q, k, v, rows, columns):
            out = oracle.attend(q[rows], k[columns], v[columns], mask_type, bias=bias[0][:, rows][..., columns])
            return q.new_zeros(5, 24).index_put((rows,), out)

        return each(one, q, k, v, used_q, used_k)

    assert_follows(layer, call, expected, *qkv(5, 6), randn(1, 6, 5, 6))


@pytest.mark.parametrize("mask_type", ["padding", "padding_causal", "padding_causal_bottom_right"])
@pytest.mark.parametrize("slots", [False, True])
@pytest.mark.parametrize("kind", ["self", "cross"])
def test_packed_sequences(mask_type, slots, kind):
    queries, keys, starts = (3, 0, 4), (3, 0, 4) if kind == "self" else (2, 1, 5), (0, 4, 6)
    starts_q, starts_k = (starts, starts) if slots else (bounds(*queries).tolist(), bounds(*keys).tolist())
    layout = {"cu_seqlens_q": bounds(*queries), "cu_seqlens_kv": bounds(*keys)}
    if slots:
        layout |= {"cu_seqlens_q_padded": bounds(4, 2, 5), "cu_seqlens_kv_padded": bounds(4, 2, 5)}
    layer = te.DotProductAttention(6, (8, 4), 2, 0.0, "thd", mask_type, (2, 0), attention_type=kind)

    def expected(_, q, k, v):
        out = q.new_zeros(11, 24)
        for a, n, b, m in zip(starts_q, queries, starts_k, keys, strict=False):
            out[a : a + n] = oracle.attend(q[a : a + n], k[b : b + m], v[b : b + m], mask_type, (2, 0))
        return out

    assert_follows(layer, lambda *x: layer(*x, **layout), expected, *qkv(11, 11, ()))


@pytest.mark.parametrize("softmax_type", ["vanilla", "off-by-one", "learnable"])
@pytest.mark.parametrize("bias_type", ["pre_scale_bias", "alibi"])
def test_biases_sinks_and_arbitrary_masks(softmax_type, bias_type):
    layer = shaken(
        te.DotProductAttention(6, (8, 4), 2, 0, "bshd", "arbitrary", softmax_scale=0.2, softmax_type=softmax_type)
    )
    hidden, alibi = torch.rand(2, 1, 4, 5) < 0.3, bias_type == "alibi"
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3]).double() if alibi else None

    def call(q, k, v, bias=None):
        options = {"core_attention_bias_type": bias_type, "core_attention_bias": bias}
        return layer(q, k, v, hidden.to(DEVICE), checkpoint_core_attention=alibi, **options)

    def expected(p, q, k, v, bias=None):
        offset = torch.zeros(6) if softmax_type == "off-by-one" else p.get("softmax_offset")
        options = {"bias": 0 if alibi else bias[0] * 0.2, "slopes": slopes, "offset": offset, "scale": 0.2}
        return each(lambda q, k, v, mask: oracle.attend(q, k, v, "arbitrary", hidden=mask, **options), q, k, v, hidden)

    assert_follows(layer, call, expected, *qkv(4, 5), *([] if alibi else [randn(1, 6, 4, 5)]))


def test_largest_logits_dropout_fp8_and_unread_masks():
    layer, (q, k, v) = te.DotProductAttention(2, 16, None, 0.5, "bshd", return_max_logit=True), randn(3, 1, 5, 2, 16)
    out, peaks = layer.eval()(q, k, v)
    scores = torch.einsum("qhd,khd->hqk", q[0], k[0]) / 4 + torch.full((5, 5), -torch.inf, device=DEVICE).triu(1)
    assert relative_error(peaks, scores.amax((1, 2))) < 1e-4
    with te.autocast(recipe=te.Float8CurrentScaling(fp8_dpa=True)):
        assert 1e-3 < relative_error(layer(q, k, v)[0], out) < 0.15
    with pytest.warns(UserWarning, match="attention_mask has no effect"):
        assert torch.equal(layer(q, k, v, q.new_ones(1, 1, 1, 5).bool())[0], out)
    with pytest.warns(UserWarning, match="window_size"):
        assert torch.equal(layer(q, k, v, window_size=(9, 2))[0], out)
    assert relative_error(layer.train()(q, k, v)[0], out) > 0.2


@pytest.mark.parametrize("layout", ["sbhd", "bshd", "thd"])
@pytest.mark.parametrize("interleaved", [False, True])
def test_rope(layout, interleaved):
    freqs, angles = (
        te.RotaryPositionEmbedding(8, 0.5, rotary_base=50, interleaved=interleaved)(9, 1),
        oracle.angles_of(10, 4, 50),
    )
    starts = torch.tensor([0, 3], device=DEVICE)

    def call(x):
        return te.apply_rotary_pos_emb(x, freqs, layout, starts, interleaved, True, bounds(5, 5))

    def expected(x):
        return each(lambda rows, start: oracle.rotate(rows.cpu(), angles[1 + start :], interleaved), x, (0, 3))

    op = (lambda x: call(x.flatten(0, 1)).view_as(x)) if layout == "thd" else in_layout(layout, call)
    assert freqs.shape == (9, 1, 1, 4)
    assert_matches(op, expected, randn(2, 5, 3, 8))


def test_rope_interpolates_positions():
    table = te.RotaryPositionEmbedding(4, seq_len_interpolation_factor=2, pretrained_max_position_embeddings=4)
    for length, stretch in ((6, 2), (16, 4)):
        assert relative_error(table(length)[:, 0, 0, :2], oracle.angles_of(length, 4) / stretch) < 1e-6


def heads_of(p, x, counts, interleaved):
    """With 2 KV groups and heads of 4. `counts` is how many heads of each kind a group has."""
    if "weight" not in p:
        stems = [name.removesuffix("weight") for name in p if name.endswith("weight") and "norm" not in name]
        return [oracle.dense(p, x, stem).view(len(x), -1, 4) for stem in stems]
    heads, kinds = oracle.dense(p, x).view(len(x), -1, 4), [kind for kind, n in enumerate(counts) for _ in range(n)]
    kinds = torch.tensor(kinds * 2 if interleaved else sorted(kinds * 2))
    return [heads[:, kinds == kind] for kind in range(len(counts))]


def multihead(p, x, memory=None, interleaved=False, position=lambda _, heads: heads, **options):
    """The output for one sequence, and the input after its norm."""
    first = next(filter(None, (within(p, f"{n}.") for n in ("layernorm_qkv", "qkv", "layernorm_query", "query_layer"))))
    x = oracle.input_norm(first, x)
    if memory is None:
        q, k, v = heads_of(first, x, (2, 1, 1), interleaved)
    else:
        (q,), (k, v) = heads_of(first, x, (2,), False), heads_of(within(p, "key_value."), memory, (1, 1), interleaved)
    return oracle.dense(p, oracle.attend(position("q", q), position("k", k), v, **options), "proj."), x


@pytest.mark.parametrize("kind", ["self", "cross"])
@pytest.mark.parametrize(
    ("fused", "interleaved", "normed"), [(False, True, True), (True, True, False), (True, False, True)]
)
def test_multihead_weight_layouts(kind, fused, interleaved, normed):
    options = {"fuse_qkv_params": fused, "qkv_weight_interleaved": interleaved, "input_layernorm": normed}
    layer = shaken(te.MultiheadAttention(12, 4, 4, 0.0, num_gqa_groups=2, attention_type=kind, **options))
    inputs = [randn(2, 5, 12), randn(2, 3, 12)][: 1 + (kind == "cross")]
    call = in_layout("sbhd", lambda x, memory=None: layer(x, encoder_output=memory))
    expected = lambda p, *x: each(lambda *rows: multihead(p, *rows, interleaved=fused and interleaved)[0], *x)  # noqa: E731
    assert_follows(layer, call, expected, *inputs)


@pytest.mark.parametrize(("norm", "before"), [("L2Normalization", False), ("RMSNorm", True), ("LayerNorm", False)])
def test_multihead_rope_and_head_norms_on_packed_rows(norm, before):
    options = {
        "qk_norm_type": norm,
        "qk_norm_eps": 0.1,
        "qk_norm_before_rope": before,
        "rotary_pos_interleaved": before,
    }
    layer = te.MultiheadAttention(
        12, 4, 4, 0.0, attn_mask_type="padding_causal", num_gqa_groups=2, qkv_format="thd", **options
    )
    freqs, angles, cu = te.RotaryPositionEmbedding(4, interleaved=before)(5), oracle.angles_of(5, 4), bounds(3, 5)

    def expected(p, x):
        def normed(name, h):
            if norm == "L2Normalization":
                return h / (h.square().sum(-1, keepdim=True) + 0.1).sqrt()
            return oracle.norm(h, **within(p, f"{name}_norm."), eps=0.1)

        def position(name, h):
            return oracle.rotate(normed(name, h), angles, True) if before else normed(name, oracle.rotate(h, angles))

        return torch.cat([multihead(p, rows, position=position)[0] for rows in x.split([3, 5])])

    call = lambda x: layer(x, rotary_pos_emb=freqs, cu_seqlens_q=cu, cu_seqlens_kv=cu)  # noqa: E731
    assert_follows(shaken(layer), call, expected, randn(8, 12))


@pytest.mark.parametrize("decoder", [False, True])
@pytest.mark.parametrize(
    "switch", ["", "apply_residual_connection_post_layernorm", "output_layernorm", "parallel_attention_mlp"]
)
def test_transformer_layer(decoder, switch):
    options = {"layer_type": "decoder" if decoder else "encoder", "window_size": (2, 0)} | (
        {switch: True} if switch else {}
    )
    if decoder and switch == "parallel_attention_mlp":
        with pytest.raises(ValueError, match=switch):
            te.TransformerLayer(16, 20, 4, 2, **options)
        return
    layer = shaken(te.TransformerLayer(16, 20, 4, 2, activation="swiglu", **options)).eval()

    def one(p, x, memory=None):
        def add(out, normed):
            return out + (normed if switch.startswith("apply") else x)

        def feed_forward(x):
            normed = oracle.input_norm(within(p, "layernorm_mlp."), x)
            return oracle.mlp(within(p, "layernorm_mlp."), normed, "swiglu"), normed

        attended = multihead(within(p, "self_attention."), x, window=(2, 0))
        if switch == "parallel_attention_mlp":
            return x + attended[0] + feed_forward(x)[0]
        x = add(*attended)
        if decoder:
            x = add(*multihead(within(p, "inter_attention."), x, memory, mask_type="no_mask"))
        x = add(*feed_forward(x))
        return oracle.norm(x, **within(p, "layernorm.")) if switch == "output_layernorm" else x

    call = in_layout("sbhd", lambda x, memory=None: layer(x, encoder_output=memory))
    inputs = [randn(2, 5, 16), randn(2, 3, 16)][: 1 + decoder]
    assert_follows(layer, call, lambda p, *x: each(lambda *rows: one(p, *rows), *x), *inputs)


def test_drop_path_drops_whole_samples():
    layer = shaken(te.TransformerLayer(8, 8, 2, None, 1e-5, 0, 0, drop_path_rate=0.5, parallel_attention_mlp=True))
    x = randn(3, 40, 8)
    dropped, branch = layer(x) - x, layer.eval()(x) - x
    kept = dropped.abs().sum((0, 2)) > 0
    assert 5 < kept.sum() < 35 and relative_error(dropped[:, kept], 2 * branch[:, kept]) < 1e-4


@pytest.mark.parametrize("reduce", [False, True])
def test_cross_entropy(reduce):
    target = torch.tensor([[1, -7, 4], [0, 10, -7]], device=DEVICE)

    def expected(x):
        options = {"ignore_index": -7, "label_smoothing": 0.1, "reduction": "mean" if reduce else "none"}
        return torch.nn.functional.cross_entropy(x.mT, target, **options)

    assert_matches(
        lambda x: te.parallel_cross_entropy(x, target, 0.1, reduce, ignore_idx=-7), expected, randn(2, 3, 11)
    )


@pytest.mark.kernel
def test_the_cross_entropy_kernel_leaves_its_logits_alone():
    labels = torch.tensor([1, -100, 4], device=DEVICE)
    # The backward pass of tanh reads the logits, and fails if they were written.
    assert_matches(
        lambda x: token_losses(x.tanh(), labels, Objective(), "triton"),
        lambda x: torch.nn.functional.cross_entropy(x.tanh(), labels, reduction="none"),
        randn(3, 50),
    )


@pytest.mark.kernel
def test_a_padded_batch_in_the_attention_kernels():
    layer, used = (
        te.DotProductAttention(2, 64, attn_mask_type="padding_causal"),
        torch.arange(9) >= torch.tensor([[3], [0]]),
    )
    layer.backend = "auto" if DEVICE == "cuda" else "triton"

    def one(q, k, v, rows):
        return q.new_zeros(9, 128).index_put((rows,), oracle.attend(q[rows], k[rows], v[rows]))

    call = in_layout("sbhd", lambda *x: layer(*x, ~used[:, None, None].to(DEVICE)))
    assert_follows(layer, call, lambda _, *x: each(one, *x, used), *randn(3, 2, 9, 2, 64, dtype=torch.bfloat16))
