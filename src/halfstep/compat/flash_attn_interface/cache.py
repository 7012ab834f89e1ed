"""FlashAttention-3's attention over a cache.

What `ops.decode_attention` takes goes there. For the rest, such as ragged batches, the sequences are copied out of the
cache into packed rows, which waits for the device.
"""

from typing import Any

import torch
from torch import Tensor

from halfstep import ops
from halfstep.compat import packing
from halfstep.compat.arguments import Window, fill_level, flash_errors
from halfstep.compat.flash_attn.layers.rotary import apply_rotary_emb
from halfstep.compat.flash_attn_interface.attend import Options, attend_packed, batched, check
from halfstep.ops.attention.call import check_bounds, fitted


@flash_errors
def flash_attn_with_kvcache(
    q: Tensor, k_cache: Tensor, v_cache: Tensor, k: Tensor | None = None, v: Tensor | None = None,
    qv: Tensor | None = None, rotary_cos: Tensor | None = None, rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None, cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None, page_table: Tensor | None = None, cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None, max_seqlen_q: int | None = None, rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None, k_descale: Tensor | None = None, v_descale: Tensor | None = None,
    softmax_scale: float | None = None, causal: bool = False, window_size: Window = (-1, -1), attention_chunk: int = 0,
    softcap: float = 0.0, rotary_interleaved: bool = True, scheduler_metadata: Tensor | None = None,
    num_splits: int = 0, pack_gqa: bool | None = None, sm_margin: int = 0, return_softmax_lse: bool = False,
) -> Any:  # fmt: skip
    """Returns the output; with `return_softmax_lse` also the log-sum-exp, and two empty split accumulators."""
    options = Options(softmax_scale, causal, window_size, attention_chunk, softcap, (q_descale, k_descale, v_descale))
    if q.dim() != (4 if cu_seqlens_q is None else 3) or k_cache.dim() != 4 or v_cache.shape[:-1] != k_cache.shape[:-1]:
        raise ValueError("q must be [B, S, H, D], or [T, H, D] with cu_seqlens_q, and the caches alike in three axes")
    flat_q, flat_qv = q.flatten(0, -3), None if qv is None else qv.flatten(0, -3)
    check(flat_q, k_cache[:0].flatten(0, 1), v_cache[:0].flatten(0, 1), flat_qv, options, packed=True)
    batch, page = len(q) if cu_seqlens_q is None else len(cu_seqlens_q) - 1, k_cache.shape[1]
    for descale in options.descales:
        if descale is not None:
            fitted("a descale", descale, (batch, k_cache.shape[2]), "[B, Hk]", q)
    place: dict[str, Any] = {
        "cache_seqlens": fill_level(cache_seqlens), "block_table": page_table, "cache_batch_idx": cache_batch_idx,
        "cache_leftpad": cache_leftpad, "rotary_cos": rotary_cos, "rotary_sin": rotary_sin,
        "rotary_interleaved": rotary_interleaved,
    }  # fmt: skip
    even = cu_seqlens_q is None or (max_seqlen_q is not None and len(q) == batch * int(max_seqlen_q) > 0)
    odd_pages = page_table is not None and (page < 16 or page & (page - 1))
    if not even or odd_pages or attention_chunk or any(x is not None for x in (qv, cu_seqlens_k_new, rotary_seqlens)):
        cu_q = packing.even_boundaries(q) if cu_seqlens_q is None else cu_seqlens_q
        new = k, v, cu_seqlens_k_new, rotary_seqlens
        out, lse = _through_a_copy(flat_q, flat_qv, cu_q, k_cache, v_cache, options, *new, **place)
        out, lse = batched(q, out, lse) if cu_seqlens_q is None else (out, lse)
    elif cu_seqlens_q is None:
        out, lse = _decode(q, k_cache, v_cache, k, v, options, num_splits=num_splits, **place)
    else:
        torch._assert_async((cu_seqlens_q.diff() == len(q) // batch).all(), "cu_seqlens_q does not fill the rows of q")
        out, lse = _decode(q.unflatten(0, (batch, -1)), k_cache, v_cache, k, v, options, num_splits=num_splits, **place)
        out, lse = out.flatten(0, 1), lse.transpose(0, 1).flatten(1)
    return (out, lse, lse.new_empty(0), lse.new_empty(0)) if return_softmax_lse else out


def _decode(
    q: Tensor, keys: Tensor, values: Tensor, k: Tensor | None, v: Tensor | None, options: Options, **place: Any
) -> tuple[Tensor, Tensor]:
    q_descale, k_descale, v_descale = options.descales
    if q.element_size() == 1:
        # BF16 holds FP8 exactly, and the logits need only the product of the two descales. New keys and values are
        # FP8 already: multiplied here and divided by the op, they round to the same bits.
        if q_descale is not None:
            k_descale = q_descale if k_descale is None else q_descale * k_descale
        q, k, v = q.bfloat16(), _descaled(k, k_descale), _descaled(v, v_descale)
    return ops.decode_attention(
        q, keys, values, k, v, **place, causal=options.causal, window=options.window, scale=options.scale,
        softcap=options.softcap, k_descale=k_descale, v_descale=v_descale, return_lse=True,
    )  # fmt: skip


def _descaled(x: Tensor | None, descale: Tensor | None) -> Tensor | None:
    if x is None:
        return None
    if x.element_size() != 1:
        raise ValueError(f"k and v must be FP8, as q is, not {x.dtype}")
    return (x if descale is None else x.float() * torch.atleast_2d(descale)[:, None, :, None]).bfloat16()


def _through_a_copy(
    q: Tensor, qv: Tensor | None, cu_q: Tensor, keys: Tensor, values: Tensor, options: Options,
    k: Tensor | None, v: Tensor | None, cu_new: Tensor | None, rotary_seqlens: Tensor | None, *,
    cache_seqlens: int | Tensor | None, block_table: Tensor | None, cache_batch_idx: Tensor | None,
    cache_leftpad: Tensor | None, rotary_cos: Tensor | None, rotary_sin: Tensor | None, rotary_interleaved: bool,
) -> tuple[Tensor, Tensor]:  # fmt: skip
    check_bounds(q, q, cu_q, None)
    zeros = torch.zeros_like(cu_q[1:])
    for x in (cache_seqlens, cache_batch_idx, cache_leftpad, rotary_seqlens):
        if isinstance(x, Tensor) and (x.shape, x.dtype, x.device) != (zeros.shape, zeros.dtype, zeros.device):
            raise ValueError(f"the cache's lengths and indices must each be {len(zeros)} int32 values on {q.device}")
    capacity = keys.shape[1] * (1 if block_table is None else block_table.shape[-1])
    old = zeros + (capacity if cache_seqlens is None else cache_seqlens)
    starts, added = zeros if cache_leftpad is None else cache_leftpad, zeros
    if k is not None and v is not None and cache_seqlens is not None:
        k, v, cu_new = _packed_new(k, v, cu_new, keys, values, cu_q)
        added = cu_new.diff()
    elif any(x is not None for x in (k, v, cu_new, rotary_cos, rotary_sin)):
        raise ValueError("k and v come together and need cache_seqlens; cu_seqlens_k_new and rotary need k and v")
    lengths = old + added - starts
    held = packing.cache_slots(keys, block_table, cache_batch_idx, starts, lengths)
    if k is not None and v is not None and cu_new is not None:
        fresh = packing.cache_slots(keys, block_table, cache_batch_idx, old, added)
        if rotary_cos is not None or rotary_sin is not None:
            first = old if rotary_seqlens is None else rotary_seqlens
            ordered = options.causal or options.chunk or max(options.window) >= 0
            tables = rotary_cos, rotary_sin, rotary_interleaved
            q, k = _rotated(q, cu_q, first, bool(ordered), *tables), _rotated(k, cu_new, first, True, *tables)
        keys[fresh], values[fresh] = k, v
    layout = cu_q, packing.boundaries(lengths), int(lengths.max())
    return attend_packed(q, keys[held], values[held], qv, options, True, *layout)


def _packed_new(
    k: Tensor, v: Tensor, cu_new: Tensor | None, keys: Tensor, values: Tensor, cu_q: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    if cu_new is None and k.dim() == v.dim() == 4:
        k, v, cu_new = k.flatten(0, 1), v.flatten(0, 1), packing.even_boundaries(k)
    pairs = (k, keys), (v, values)
    fit = all((x.shape, x.dtype, x.device) == ((len(k), *to.shape[2:]), to.dtype, to.device) for x, to in pairs)
    if cu_new is None or cu_new.shape != cu_q.shape or not fit:
        raise ValueError("k and v must be [B, S, Hk, D], or [T, Hk, D] with cu_seqlens_k_new, and match the caches")
    check_bounds(k, k, cu_new, None)
    start, stop = cu_new[[0, -1]].tolist()
    if not 0 <= start <= stop <= len(k):
        raise ValueError(f"cu_seqlens_k_new runs from {start} to {stop}, but k has {len(k)} tokens")
    return k[start:stop], v[start:stop], cu_new - start


def _rotated(
    x: Tensor, bounds: Tensor, first: Tensor, ordered: bool, cos: Tensor | None, sin: Tensor | None, interleaved: bool
) -> Tensor:
    sequence, place = packing.owners(bounds, len(x))
    inside = (place >= 0) & (place < bounds.diff()[sequence])
    positions = (first[sequence] + place * ordered).where(inside, 0)
    if cos is None or sin is None or ((positions < 0) | (positions >= len(cos))).any():
        raise ValueError("rotary_cos and rotary_sin must come together, and reach every new position")
    # Each token as a sequence of its own.
    turned = apply_rotary_emb(x.float()[:, None], cos, sin, interleaved, seqlen_offsets=positions)[:, 0]
    largest = torch.finfo(x.dtype).max  # a turn can take an FP8 value out of range
    return turned.clamp(-largest, largest).to(x.dtype)
