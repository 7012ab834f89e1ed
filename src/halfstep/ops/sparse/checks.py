"""What the sparse ops refuse. Row numbers are checked on the device, so that the host never waits."""

import math

import torch
from torch import Tensor


def check_indexed(
    q: Tensor, keys: Tensor, value_dim: int, scale: float, chosen: Tensor | None, spans: Tensor | None,
    sinks: Tensor | None,
) -> None:  # fmt: skip
    if q.dim() != 3 or keys.dim() != 2 or q.shape[2] != keys.shape[1] or not q.shape[1]:
        raise ValueError(f"q must be [T, H, D] and keys [N, D], not {tuple(q.shape)} and {tuple(keys.shape)}")
    _check_operands(q, scale, keys=keys)
    if not 0 < value_dim <= q.shape[2]:
        raise ValueError(f"value_dim is {value_dim}, but the value is a part of a key of {q.shape[2]} channels")
    if chosen is None and spans is None:
        raise ValueError("indexed_attention needs chosen rows, spans or both")
    if sinks is not None and (sinks.shape != q.shape[1:2] or sinks.device != q.device):
        raise ValueError(f"sinks must be [{q.shape[1]}] on {q.device}, not {list(sinks.shape)} on {sinks.device}")
    if chosen is not None:
        _check_integers("chosen", chosen, (q.shape[0], None), q)
        _check_range(chosen, -1, len(keys) - 1, "a chosen row is neither -1 nor in the table of keys")
    if spans is not None:
        _check_integers("spans", spans, (q.shape[0], None, 2), q)
        if spans.shape[1] not in (1, 2):
            raise ValueError(f"a query has 1 or 2 spans, not {spans.shape[1]}")
        _check_range(spans, 0, len(keys), "a span leaves the table of keys")


def check_nearby(q: Tensor, kv: Tensor, shared: Tensor, scale: float, chosen: Tensor, reach: int) -> None:
    fit = (q.dim(), kv.dim(), shared.dim()) == (3, 3, 2) and q.shape[:2] == kv.shape[:2] and len(shared) == len(q)
    if not (fit and 0 < shared.shape[1] < q.shape[2] < shared.shape[1] + kv.shape[2]):
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, kv, shared))
        raise ValueError(f"q must be [T, H, P + R], kv [T, H, P + V] and shared [T, R], not {shapes}")
    _check_operands(q, scale, kv=kv, shared=shared)
    _check_integers("chosen", chosen, (q.shape[0], None), q)
    back = torch.arange(len(q), dtype=torch.int32, device=q.device)[:, None] - chosen
    _check_range(back.masked_fill_(chosen < 0, 0), 0, reach - 1, "a chosen key is after its query, or out of reach")


def check_blocks(
    q: Tensor, k: Tensor, v: Tensor, blocks: Tensor, block_size: int, scale: float, first: Tensor, last: Tensor
) -> None:
    if q.dim() != 3 or k.dim() != 3 or k.shape != v.shape or q.shape[2] != k.shape[2] or not q.shape[2]:
        shapes = ", ".join(str(tuple(x.shape)) for x in (q, k, v))
        raise ValueError(f"q must be [T, H, D], and k and v [N, G, D], not {shapes}")
    if not (q.shape[1] and k.shape[1]) or q.shape[1] % k.shape[1]:
        raise ValueError(f"{q.shape[1]} query heads cannot share {k.shape[1]} KV heads evenly")
    _check_operands(q, scale, k=k, v=v)
    if block_size < 1:
        raise ValueError(f"block_size must be positive, not {block_size}")
    _check_integers("blocks", blocks, (q.shape[0], k.shape[1], None), q)
    _check_integers("first", first, (q.shape[0],), q)
    _check_integers("last", last, (q.shape[0],), q)
    _check_range(blocks, -1, -(-len(k) // block_size) - 1, "a block is neither -1 nor in the table of keys")
    _check_range(first, 0, len(k), "a document's first row is not in the table of keys")
    _check_range(last, -1, len(k) - 1, "a query's last row is not in the table of keys")


def _check_operands(q: Tensor, scale: float, **others: Tensor) -> None:
    for name, x in others.items():
        if (x.dtype, x.device) != (q.dtype, q.device):
            raise ValueError(f"{name} is {x.dtype} on {x.device}, but q is {q.dtype} on {q.device}")
    if not 0 < scale < math.inf:
        raise ValueError(f"scale must be positive and finite, not {scale}")


def _check_integers(name: str, x: Tensor, shape: tuple[int | None, ...], q: Tensor) -> None:
    if x.dim() != len(shape) or any(size is not None and size != has for size, has in zip(shape, x.shape, strict=True)):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise ValueError(f"{name} must have shape [{wanted}], not {list(x.shape)}")
    if (x.dtype, x.device) != (torch.int32, q.device):
        raise ValueError(f"{name} must be int32 on {q.device}, not {x.dtype} on {x.device}")


def _check_range(x: Tensor, lowest: int, highest: int, message: str) -> None:
    if x.numel():
        low, high = x.aminmax()
        torch._assert_async((low >= lowest) & (high <= highest), message)
