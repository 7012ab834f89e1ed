"""Norm, RoPE, SwiGLU and the linear layer, each against PyTorch's own functions or complex arithmetic in FP64."""

import pytest
import torch
import torch.nn.functional as F
from support.numerics import BACKENDS, DEVICE, assert_matches, randn, relative_error

from halfstep import ops
from halfstep.ops import backends
from halfstep.ops.embedding import embed
from halfstep.ops.linear import linear
from halfstep.ops.linear.weight import GemmWeight
from halfstep.ops.mlp import mlp
from halfstep.ops.rotary import split_and_rope
from halfstep.spec.activation import SWIGLU

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory")]
every_backend = pytest.mark.parametrize("backend", BACKENDS)
every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])


@every_backend
@every_dtype
@pytest.mark.parametrize("shape", [(2, 37, 96), (19, 2560), (1, 7)])
def test_rms_norm(backend, dtype, shape):
    x, residual, weight = randn(*shape, dtype=dtype), randn(*shape, dtype=dtype), randn(shape[-1])
    assert_matches(
        lambda x, w: ops.rms_norm(x, w, 1e-2, backend=backend), lambda x, w: F.rms_norm(x, w.shape, w, 1e-2), x, weight
    )
    assert_matches(
        lambda x, r, w: ops.add_rms_norm(x, r, w, 1e-2, backend=backend),
        lambda x, r, w: (F.rms_norm(x + r, w.shape, w, 1e-2), x + r),
        x,
        residual,
        weight,
    )


def angles(positions, pairs):
    turned = torch.arange(positions, device=DEVICE)[:, None] * 0.7 ** torch.arange(pairs, device=DEVICE)
    return turned.cos(), turned.sin()


def rotated(x, cos, sin, weight=None):
    x = x if weight is None else F.rms_norm(x, weight.shape, weight, 1e-3)
    product = torch.complex(*x.chunk(2, -1)) * torch.complex(cos.double(), sin.double())[..., None, :]
    return torch.cat([product.real, product.imag], -1)


@every_backend
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(("heads", "kv_heads", "width"), [(4, 2, 32), (21, 3, 20), (2, 2, 128)])
@pytest.mark.parametrize("normed", [False, True])
def test_split_and_rope(backend, dtype, heads, kv_heads, width, normed):
    cos, sin = angles(11, width // 2)

    def oracle(qkv, q_weight=None, k_weight=None):
        groups = qkv.view(11, kv_heads, -1, width)
        q, k, v = groups[:, :, :-2].flatten(1, 2), groups[:, :, -2], groups[:, :, -1]
        return rotated(q, cos, sin, q_weight), rotated(k, cos, sin, k_weight), v

    def op(qkv, q_weight=None, k_weight=None):
        return split_and_rope(qkv, kv_heads, cos, sin, q_weight, k_weight, 1e-3, backend)

    weights = [randn(width), randn(width)] if normed else []
    assert_matches(op, oracle, randn(11, heads + 2 * kv_heads, width, dtype=dtype), *weights)


@every_backend
@pytest.mark.parametrize("offset", [0, 5, [9, 2]])
def test_rope_with_offsets(backend, offset):
    cos, sin = angles(16, 8)
    shift = torch.tensor(offset, device=DEVICE)
    rows = (torch.arange(7, device=DEVICE) + shift.view(-1, 1)).expand(2, 7)
    given = offset if isinstance(offset, int) else shift
    assert_matches(
        lambda x, w: ops.rope(x, cos, sin, offset=given, norm_weight=w, eps=1e-3, backend=backend),
        lambda x, w: rotated(x, cos[rows], sin[rows], w),
        randn(2, 7, 3, 16),
        randn(16),
    )


@every_backend
def test_rope_with_positions(backend):
    cos, sin = angles(16, 8)
    positions = torch.tensor([0, 1, 2, 0, 1], device=DEVICE)
    assert_matches(
        lambda x: ops.rope(x, cos, sin, positions=positions, offset=3, backend=backend),
        lambda x: rotated(x, cos[positions + 3], sin[positions + 3]),
        randn(5, 2, 16),
    )


def glu(gate_up):
    return F.silu(gate_up[..., 0::2]) * gate_up[..., 1::2]


@every_backend
@every_dtype
@pytest.mark.parametrize("scale", [1, 60])
def test_swiglu(backend, dtype, scale):
    assert_matches(lambda x: ops.swiglu(x, backend=backend), glu, randn(3, 23, 94, dtype=dtype, scale=scale))


@pytest.mark.parametrize("backend", [*BACKENDS, "triton-gemm"])
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(300, 136, 392), (5, 8, 8)])
def test_gated_mlp(backend, tokens, hidden, width):
    def op(x, gate_up, down):
        return mlp(x, GemmWeight.derive(gate_up, x.dtype), GemmWeight.derive(down, x.dtype), SWIGLU, backend=backend)

    weights = randn(2 * width, hidden, scale=hidden**-0.5), randn(hidden, width)
    x = randn(tokens, hidden, dtype=torch.bfloat16)
    assert_matches(op, lambda x, gate_up, down: glu(x @ gate_up.T) @ down.T, x, *weights)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_linear_returns_ordinary_gradients(dtype):
    op = lambda x, w, b: linear(x, GemmWeight.derive(w, dtype), b)  # noqa: E731
    assert_matches(op, F.linear, randn(24, 16, dtype=dtype), randn(40, 16), randn(40))


def test_weight_gradients_add_up_in_fp32_over_micro_batches():
    weight = randn(40, 16).requires_grad_()
    weight.grad = torch.full_like(weight, 1000.0)  # in BF16 its last place would be 4
    batches = [(randn(24, 16, dtype=torch.bfloat16), randn(24, 40, dtype=torch.bfloat16)) for _ in range(3)]
    for x, grad in batches:
        linear(
            x, GemmWeight(weight, weight.detach().bfloat16(), lambda gradient: gradient.add_to(weight.grad))
        ).backward(grad)
    expected = sum(grad.double().T @ x.double() for x, grad in batches)
    # cuBLAS keeps the product in FP32 too; elsewhere it is rounded once.
    assert relative_error(weight.grad - 1000, expected) < (2e-5 if DEVICE == "cuda" else 4e-3)


@every_backend
@pytest.mark.parametrize(("width", "dtype"), [(4, torch.float32), (1100, torch.bfloat16)])
def test_embedding_gradients_add_into_the_rows_that_were_read(backend, width, dtype):
    weight, tokens = randn(9, width).requires_grad_(), torch.tensor([3, 7, 8, 7, 3, 7, 0], device=DEVICE)[::2]
    rows, grad = F.embedding(tokens, weight).to(dtype), randn(4, width, dtype=dtype)
    (expected,) = torch.autograd.grad(rows, weight, grad)
    weight.grad = torch.ones_like(weight)
    (actual := embed(tokens, weight, weight.detach(), dtype, backend)).backward(grad)
    assert torch.equal(actual, rows)
    torch.testing.assert_close(weight.grad, expected + 1)


@pytest.mark.kernel
def test_a_token_beyond_the_embedding_reads_as_nan_and_writes_nothing():
    weight, room = randn(9, 4).requires_grad_(), torch.zeros(11, 4, device=DEVICE)
    weight.grad = room[1:-1]
    rows = embed(torch.tensor([9, -1], device=DEVICE), weight, weight.detach(), torch.float32, "triton")
    rows.backward(torch.ones_like(rows))
    assert rows.isnan().all() and not room.any()


@every_backend
def test_strided_empty_and_broadcast_tensors(backend):
    weight = randn(24)[::2].requires_grad_()
    x = randn(12, 5).T.requires_grad_()
    ours = torch.autograd.grad(ops.swiglu(ops.rms_norm(x, weight, backend=backend), backend=backend).sum(), (x, weight))
    theirs = torch.autograd.grad(glu(F.rms_norm(x, (12,), weight, 1e-6)).sum(), (x, weight))
    torch.testing.assert_close(ours, theirs)
    nothing = ops.swiglu(ops.rms_norm(x[:0], weight, backend=backend), backend=backend)
    assert nothing.shape == (0, 6)
    assert not torch.autograd.grad(nothing.sum(), weight)[0].any()


@pytest.mark.gpu
def test_rows_past_two_to_the_31_elements():
    x, weight = torch.zeros(2**19 + 8, 4096, dtype=torch.bfloat16, device=DEVICE), randn(4096)
    x[-8:] = randn(8, 4096)
    big, small = x.requires_grad_(), x[-8:].detach().clone().requires_grad_()
    for rows in (big, small):
        out = ops.swiglu(ops.rms_norm(rows, weight, backend="triton"), backend="triton")
        out.backward(out.detach())
    assert torch.equal(big.grad[-8:], small.grad)


def test_a_named_backend_runs_or_says_why_not():
    backends.forget()
    ops.swiglu(randn(2, 4), backend="triton")
    assert backends.record()["backends"] == {"swiglu": ["triton"]}
    with pytest.raises(ValueError, match=r"swiglu cannot run on triton: it does not take torch\.float64"):
        ops.swiglu(randn(2, 4, dtype=torch.float64), backend="triton")
    with pytest.raises(ValueError, match="no backend 'cuda'; it has auto, reference, triton"):
        ops.swiglu(randn(2, 4), backend="cuda")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: ops.rms_norm(randn(2, 4), randn(5)), "weight has shape"),
        (lambda: ops.add_rms_norm(randn(2, 4), randn(1, 4), randn(4)), "residual is"),
        (lambda: ops.swiglu(randn(2, 5)), "alternate gate and up"),
        (lambda: ops.rope(randn(4, 2, 8), *angles(4, 3)), "tables"),
        (lambda: ops.rope(randn(4, 2, 8), *angles(4, 4), offset=1), "do not fit"),
    ],
)
def test_bad_shapes_are_refused(call, message):
    with pytest.raises(ValueError, match=message):
        call()
