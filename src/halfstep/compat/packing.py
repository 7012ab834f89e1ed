"""Index arithmetic that brings caches, partly used slots and chunks into the packed layout of `ops.attention`."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def boundaries(lengths: Tensor) -> Tensor:
    return pad(lengths.cumsum(0, dtype=torch.int32), (1, 0))


def even_boundaries(x: Tensor) -> Tensor:
    """Of `[B, S, ...]` with its first two axes flattened."""
    return torch.arange(x.shape[0] + 1, dtype=torch.int32, device=x.device) * x.shape[1]


def owners(bounds: Tensor, tokens: int) -> tuple[Tensor, Tensor]:
    """Each packed row's sequence and its place there. Rows outside all of them count from the nearest."""
    row = torch.arange(tokens, dtype=bounds.dtype, device=bounds.device)
    sequence = torch.searchsorted(bounds[1:-1].contiguous(), row, right=True)
    return sequence, row - bounds[sequence]


def cache_slots(
    cache: Tensor, table: Tensor | None, rows: Tensor | None, starts: Tensor, lengths: Tensor
) -> tuple[Tensor, Tensor]:
    """Indices along the first two axes of `cache` for a run of slots of each sequence. This waits for the device."""
    if cache.dim() != 4 or (table is not None and (table.dim() != 2 or table.is_floating_point())):
        raise ValueError("a cache must have four axes, and its block_table must be a matrix of integers")
    size, name = cache.shape[1], "the cache" if table is None else "block_table"
    count, capacity = (len(cache), size) if table is None else (len(table), size * table.shape[1])
    rows = torch.arange(len(lengths), device=cache.device) if rows is None else rows
    if ((starts < 0) | (lengths < 0) | (starts.long() + lengths > capacity) | (rows < 0) | (rows >= count)).any():
        raise ValueError(
            f"{name} has {count} rows of {capacity} tokens, which do not hold the lengths {lengths.tolist()} "
            f"from the slots {starts.tolist()} of the rows {rows.tolist()}"
        )
    sequence, place = owners(boundaries(lengths), int(lengths.sum()))
    row, slot = rows[sequence], starts[sequence] + place
    if table is None:
        return row, slot
    page = table[row, slot // size]
    if ((page < 0) | (page >= len(cache))).any():
        raise ValueError(f"block_table names a page outside the {len(cache)} that the cache has")
    return page, slot % size


def only_used(x: Tensor, bounds: Tensor, used: Tensor) -> Tensor:
    """Zeroes the rest of each slot, which may hold NaN: a kernel's tile reaches into it with a weight of 0."""
    sequence, place = owners(bounds, len(x))
    return x.where((place < used[sequence])[:, None, None], x.new_zeros(()))


def segments(
    cu_q: Tensor, cu_k: Tensor, queries: Tensor, keys: Tensor, chunk: int, longest_k: int
) -> tuple[Tensor, Tensor]:
    """Boundaries under which only the first `queries` and `keys` of each slot meet, and only within a chunk.

    Every sequence becomes the same number of shorter ones: its queries that lie before the first chunk, each chunk,
    its unused queries, its unused keys. All but the chunks lack keys or queries, and so give zeros.
    """
    queries, keys = queries[:, None], keys[:, None]
    none = torch.zeros_like(keys)
    if chunk:
        cuts = torch.arange(0, max(longest_k, 1), chunk, dtype=keys.dtype, device=keys.device).minimum(keys)
        q_cuts = (cuts + queries - keys).clamp(min=0)
    else:
        cuts = q_cuts = none
    q_bounds = cu_q[:-1, None] + torch.cat([none, q_cuts, queries, cu_q.diff()[:, None]], 1)
    k_bounds = cu_k[:-1, None] + torch.cat([none, cuts, keys, keys], 1)
    return torch.cat([q_bounds.flatten(), cu_q[-1:]]), torch.cat([k_bounds.flatten(), cu_k[-1:]])
