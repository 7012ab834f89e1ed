from dataclasses import replace

import pytest
import torch
from support.chips import pretend
from support.numerics import DEVICE, TOLERANCE, randn, relative_error
from torch.utils._python_dispatch import TorchDispatchMode

from halfstep import hardware, nn, ops
from halfstep.models.recompute import recomputed
from halfstep.ops import backends
from halfstep.ops.matmul import add_matmul, cublas_gemm, matmul
from halfstep.ops.quantize import quantize_both
from halfstep.ops.quantize.quantized import Quantized
from halfstep.ops.quantize.source import Source
from halfstep.spec.formats import SCHEMES
from halfstep.spec.precision import RECIPES

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory")]

PAIRS = {
    "tensor": (replace(SCHEMES["fp8-tensor"], element="e5m2"), SCHEMES["fp8-tensor"]),
    "row": (SCHEMES["fp8-row"], SCHEMES["fp8-row"]),
    "block-1d-2d": (SCHEMES["fp8-block-1d"], SCHEMES["fp8-block-2d"]),
    "block-1d-1d": (SCHEMES["fp8-block-1d"], SCHEMES["fp8-block-1d"]),
    "mxfp8": (replace(SCHEMES["mxfp8"], element="e5m2"), SCHEMES["mxfp8"]),
    "mxfp4": (SCHEMES["mxfp4"], SCHEMES["mxfp4-2d"]),
    "mxfp8-mxfp4": (SCHEMES["mxfp8"], SCHEMES["mxfp4-2d"]),
    "nvfp4": (SCHEMES["nvfp4"], SCHEMES["nvfp4-2d"]),
}
# The device at hand, one with every format, and one with none.
CHIPS = [None, "sm100", "sm80"]
# Hopper's FP8 tensor cores keep about 14 bits of a sum.
EXACT = 1e-3 if DEVICE == "cuda" else 2e-6


def uneven(rows, columns):
    """Each row and each run of 16 has a magnitude of its own, so that a misplaced scale shows."""
    runs = torch.exp2(2 * randn(1, -(-columns // 16))).repeat_interleave(16, 1)[:, :columns]
    return randn(rows, columns) * torch.exp2(randn(rows, 1)) * runs


def quantized(x, scheme):
    if hardware.uses_fnuz(x.device) and scheme.scaling not in ("mx", "nv"):
        scheme = replace(scheme, element=scheme.element + "fnuz")
    made = quantize_both(Source(x), scheme, True, False, "reference").rowwise
    if scheme.scaling == "block" and not scheme.square:  # as the kernels lay them out
        made = replace(made, scales=made.scales.T.contiguous().T)
    return made


def operands(pair, rows=140, columns=144, depth=270):
    return [quantized(uneven(count, depth), scheme) for count, scheme in zip((rows, columns), PAIRS[pair], strict=True)]


def exact(left, right):
    return left.dequantize().double() @ right.dequantize().double().T


@pytest.mark.parametrize("arch", [*CHIPS, "gfx942", "gfx1100"])
@pytest.mark.parametrize("pair", PAIRS)
def test_a_product_is_that_of_the_dequantized_operands(pair, arch, monkeypatch):
    pretend(monkeypatch, arch)
    left, right = operands(pair)
    assert relative_error(matmul(left, right, torch.float32, "triton"), exact(left, right)) < EXACT


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("pair", ["tensor", "mxfp8"])
def test_a_bias_and_a_narrow_output(pair, dtype):
    left, right = operands(pair, 33, 21, 128)
    bias = randn(42, scale=50.0)[::2]
    out = matmul(left, right, dtype, "triton", bias, fast=True)
    assert out.dtype == dtype and relative_error(out, exact(left, right) + bias) < TOLERANCE[dtype]


@pytest.mark.parametrize(
    ("pair", "dtype"),
    [("row", torch.float32), ("mxfp4", torch.float32), ("mxfp4", torch.bfloat16), ("nvfp4", torch.bfloat16)],
)
def test_a_product_is_added_into_a_total(pair, dtype):
    left, right = operands(pair, 33)
    total = randn(33, 144, dtype=dtype, scale=100.0)
    expected = total + exact(left, right)
    add_matmul(total, left, right, "triton")
    assert relative_error(total, expected) < (EXACT if dtype == torch.float32 else TOLERANCE[dtype])


@pytest.mark.parametrize("arch", CHIPS[:2])
@pytest.mark.parametrize(
    "pair", ["tensor", "mxfp4"] if DEVICE == "cuda" else ["tensor", "block-1d-2d", "mxfp4", "nvfp4"]
)
def test_sizes_of_zero_and_one(pair, arch, monkeypatch):
    pretend(monkeypatch, arch)
    for shape in [(0, 16, 8), (5, 0, 8), (5, 16, 0), (1, 1, 1)]:
        left, right = operands(pair, *shape)
        assert relative_error(matmul(left, right, torch.float32, "triton"), exact(left, right)) < EXACT, shape


def test_tiles_cover_an_output_of_several_bands():
    left, right = operands("tensor", 9 * 128 + 1, 144, 32)
    assert relative_error(matmul(left, right, torch.float32, "triton"), exact(left, right)) < EXACT


@pytest.mark.parametrize("arch", CHIPS)
@pytest.mark.parametrize("pair", PAIRS)
def test_a_non_finite_input_shows_in_its_row(pair, arch, monkeypatch):
    pretend(monkeypatch, arch)
    for bad in (torch.inf, torch.nan):
        x = uneven(4, 270)
        x[2, 260] = bad
        out = matmul(quantized(x, PAIRS[pair][0]), quantized(uneven(16, 270), PAIRS[pair][1]), torch.float32, "triton")
        assert not out[2].isfinite().any()


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e4m3fnuz", "e5m2fnuz"])
def test_emulation_decodes_every_byte(element, monkeypatch):
    monkeypatch.setattr(hardware, "has_fp8", lambda _: False)
    scheme, one = replace(SCHEMES["fp8-tensor"], element=element), torch.ones(1, device=DEVICE)
    data = torch.nn.functional.pad(torch.arange(256, device=DEVICE).byte()[:, None], (0, 31))
    left, right = Quantized(data, one, None, scheme, 1), Quantized(data[64:80], one, None, scheme, 1)
    out = matmul(left, right, torch.float32, "triton")
    torch.testing.assert_close(out, exact(left, right).float(), rtol=0, atol=0, equal_nan=True)


def test_operands_that_do_not_fit_are_refused():
    (left, right), (_, shallow), (other, _) = operands("row", 4, 16), operands("row", 4, 16, 32), operands("mxfp8", 4)
    with pytest.raises(ValueError, match=r"cannot multiply \[4, 288\] by \[32, 16\]"):
        matmul(left, shallow, torch.float32, "triton")
    with pytest.raises(ValueError, match="mxfp8 cannot be multiplied by fp8-row"):
        matmul(other, right, torch.float32, "triton")
    with pytest.raises(ValueError, match="padded to 288"):
        matmul(replace(left, data=left.data[:, :270]), right, torch.float32, "triton")


@pytest.mark.gpu
@pytest.mark.parametrize("pair", ["mxfp8", "mxfp4", "mxfp8-mxfp4"])
def test_the_block_scaled_kernel_on_a_chip_where_triton_emulates_it(pair, monkeypatch):
    monkeypatch.setattr(hardware, "has_microscaling", lambda *_: True)
    left, right = operands(pair)
    backends.forget()
    assert relative_error(matmul(left, right, torch.float32, "triton"), exact(left, right)) < EXACT
    assert backends.used[f"matmul {right.scheme.family}"] == {"triton"}


def ran_natively(recipe, backend):
    backends.forget()
    nn.Linear(32, 16, device=DEVICE, recipe=recipe, backend=backend)(randn(16, 32))
    [[ran]] = [ran for op, ran in backends.record()["backends"].items() if op.startswith("matmul")]
    return "emulated" not in ran


@pytest.mark.parametrize("recipe", RECIPES)
def test_recipe_support_says_what_a_layer_then_does(recipe):
    assert ops.recipe_support(recipe) == ("native" if ran_natively(recipe, "auto") else "emulated")


@pytest.mark.parametrize(
    ("arch", "native"),
    [("sm80", ()), ("sm90", ("fp8",)), ("sm100", ("fp8", "mx", "nv")), ("gfx942", ("fp8",)),
     ("gfx950", ("fp8", "mx")), ("gfx1100", ())],
)  # fmt: skip
def test_recipe_support_on_other_chips(arch, native, monkeypatch):
    pretend(monkeypatch, arch)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    for recipe in ("fp8-current", "mxfp8", "nvfp4"):
        assert ops.recipe_support(recipe, "cuda") == ("native" if recipe.startswith(native) else "emulated")
        assert ran_natively(recipe, "triton") == recipe.startswith(native)


@pytest.mark.parametrize("device", ["mps"] if DEVICE == "cuda" else ["mps", "cuda"])
def test_a_device_that_cannot_hold_a_layer_is_unsupported(device):
    assert ops.recipe_support("mxfp8", device) == "unsupported"
    with pytest.raises((RuntimeError, TypeError, AssertionError)):
        nn.Linear(32, 16, device=device, recipe="mxfp8")(torch.zeros(4, 32, device=device))


@pytest.mark.parametrize("recipe", ["fp8-current", "mxfp4"])
def test_selective_recompute_repeats_only_the_gemm_that_widens(recipe):
    backend = "auto" if DEVICE == "cuda" else "triton"
    sizes = (32, 64), (64, 64), (64, 32)
    layers = [nn.Linear(*size, False, DEVICE, recipe=recipe, backend=backend) for size in sizes]
    block, x = torch.nn.Sequential(*layers, torch.nn.Tanh()), randn(16, 32).requires_grad_()

    class Count(TorchDispatchMode):
        gemms = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            self.gemms += op.name() in ("halfstep::triton_product", "halfstep::cublaslt_product")
            return op(*args, **(kwargs or {}))

    def backward(mode):
        out = recomputed(mode, block, x)
        with Count() as count:
            return torch.autograd.grad(out.sum(), x)[0], count.gemms

    (expected, plain), (actual, selective) = backward("none"), backward("selective")
    assert torch.equal(actual, expected) and selective == plain + 1


@pytest.mark.gpu
@pytest.mark.parametrize("turned", [False, True])
@pytest.mark.parametrize("offset", [0, 8])
@pytest.mark.parametrize(("rows", "depth", "columns"), [(8195, 2112, 2048), (16384, 4096, 4096)])
def test_large_plain_products(rows, depth, columns, turned, offset):
    left = randn(rows * depth + offset, dtype=torch.bfloat16)[offset:].view(rows, depth)
    right = randn(depth, columns, dtype=torch.bfloat16) if turned else randn(columns, depth, dtype=torch.bfloat16).T
    assert relative_error(cublas_gemm.plain_product(left, right), left.double() @ right.double()) < 2e-3
