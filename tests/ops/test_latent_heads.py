import pytest
import torch
from support.numerics import BACKENDS, assert_matches, randn

from halfstep.ops.rotary.latent import latent_heads

pytestmark = [pytest.mark.kernel, pytest.mark.usefixtures("dirty_memory")]


def by_complex_numbers(q, kv, shared, angles, interleaved):
    def turned(x):
        pairs = (x[..., ::2], x[..., 1::2]) if interleaved else x.chunk(2, -1)
        product = torch.complex(*pairs) * torch.exp(1j * angles.double())[:, None]
        return torch.cat([product.real, product.imag], -1)

    plain = q.shape[2] - shared.shape[1]
    keys = torch.cat([kv[..., :plain], turned(shared[:, None].repeat(1, q.shape[1], 1))], -1)
    return torch.cat([q[..., :plain], turned(q[..., plain:])], -1), keys, kv[..., plain:]


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.parametrize(
    ("heads", "plain", "turning", "value", "interleaved", "dtype"),
    [
        (2, 128, 64, 128, True, torch.bfloat16),
        (19, 12, 6, 20, True, torch.float32),
        (3, 10, 12, 5, False, torch.float32),
    ],
)
def test_heads_and_gradients_match_fp64(backend, heads, plain, turning, value, interleaved, dtype):
    angles, rank = randn(5, turning // 2), 32
    assert_matches(
        lambda q, kv, down: latent_heads(q, kv, down[:, rank:], angles.cos(), angles.sin(), interleaved, backend),
        lambda q, kv, down: by_complex_numbers(q, kv, down[:, rank:], angles, interleaved),
        randn(5, heads, plain + turning, dtype=dtype),
        randn(5, heads, plain + value, dtype=dtype),
        randn(5, rank + turning, dtype=dtype),
    )


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_values_are_not_copied(backend):
    kv, angles = randn(5, 3, 15), randn(5, 6)
    values = latent_heads(randn(5, 3, 22), kv, randn(5, 12), angles.cos(), angles.sin(), False, backend)[2]
    assert values.data_ptr() == kv[..., 10:].data_ptr()
