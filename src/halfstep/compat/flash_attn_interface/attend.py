"""FlashAttention-3's options as calls of `ops.attention`."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from halfstep import ops
from halfstep.compat import packing
from halfstep.compat.arguments import Window
from halfstep.ops.attention.call import Call, check_bounds, check_tensors, read_window
from halfstep.ops.attention.reference import reference

_WIDEST = 256  # head size of the kernels


class Options(NamedTuple):
    scale: float | None
    causal: bool
    window: Window
    chunk: int
    softcap: float
    descales: tuple[Tensor | None, ...]
    deterministic: bool = False


def attend(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options, with_lse: bool) -> tuple[Tensor, Any]:
    check(q, k, v, qv, options, packed=False)
    if not options.chunk:
        return _run(q, k, v, qv, options, with_lse, None, None)
    layout = packing.even_boundaries(q), packing.even_boundaries(k), k.shape[1]
    qv = None if qv is None else qv.flatten(0, 1)
    out, lse = attend_packed(q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1), qv, options, with_lse, *layout)
    return batched(q, out, lse)


def batched(q: Tensor, out: Tensor, lse: Tensor | None) -> tuple[Tensor, Any]:
    """Packed results in the layout of `q`."""
    return out.unflatten(0, q.shape[:2]), None if lse is None else lse.unflatten(1, q.shape[:2]).transpose(0, 1)


def attend_packed(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options, with_lse: bool,
    cu_q: Tensor, cu_k: Tensor, longest_k: int, used_q: Tensor | None = None, used_k: Tensor | None = None,
) -> tuple[Tensor, Any]:  # fmt: skip
    check(q, k, v, qv, options, packed=True)
    check_bounds(q, k, cu_q, cu_k)
    if used_q is None and used_k is None and not options.chunk:
        return _run(q, k, v, qv, options, with_lse, cu_q, cu_k)
    sequences, queries, keys = len(cu_q) - 1, _used("seqused_q", used_q, cu_q), _used("seqused_k", used_k, cu_k)
    if used_q is not None:
        q = packing.only_used(q, cu_q, queries)
        qv = None if qv is None else packing.only_used(qv, cu_q, queries)
    if used_k is not None:
        k, v = packing.only_used(k, cu_k, keys), packing.only_used(v, cu_k, keys)
    if options.chunk:
        longest_k = int(longest_k)
        torch._assert_async((keys <= longest_k).all(), "a sequence is longer than max_seqlen_k")
    cu_q, cu_k = packing.segments(cu_q, cu_k, queries, keys, options.chunk, longest_k)
    each, shape = (len(cu_q) - 1) // sequences, (sequences, k.shape[1])
    descales = tuple(None if x is None else x.expand(shape).repeat_interleave(each, 0) for x in options.descales)
    return _run(q, k, v, qv, options._replace(descales=descales), with_lse, cu_q, cu_k)


def check(q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options, packed: bool) -> None:
    check_tensors(q, k, v[..., :_WIDEST], packed)
    fp8 = q.element_size() == 1
    if qv is not None and (qv.shape != (*q.shape[:-1], v.shape[-1]) or qv.dtype != q.dtype):
        raise ValueError(f"qv must be like q with the head size of v, {v.shape[-1]}, not {tuple(qv.shape)} {qv.dtype}")
    if fp8 and (qv is not None or v.shape[-1] > _WIDEST):
        raise ValueError(f"FP8 inputs go neither with qv nor with a head size over {_WIDEST}")
    if not fp8 and any(x is not None for x in options.descales):
        raise ValueError(f"descales go with FP8 inputs, not with {q.dtype}")
    if options.chunk < 0 or options.softcap < 0:
        raise ValueError(f"attention_chunk and softcap cannot be negative: {options.chunk} and {options.softcap}")


def _used(name: str, used: Tensor | None, bounds: Tensor) -> Tensor:
    slots = bounds.diff()
    if used is None:
        return slots
    if (used.shape, used.dtype, used.device) != (slots.shape, slots.dtype, slots.device):
        raise ValueError(f"{name} must be {len(slots)} int32 values on {slots.device}")
    torch._assert_async(((used >= 0) & (used <= slots)).all(), f"{name} does not fit its slots")
    return used


def _run(
    q: Tensor, k: Tensor, v: Tensor, qv: Tensor | None, options: Options, with_lse: bool,
    cu_q: Tensor | None, cu_k: Tensor | None,
) -> tuple[Tensor, Any]:  # fmt: skip
    if qv is not None:  # q . k + qv . v is one product over both heads
        q, k = torch.cat([q, qv], -1), torch.cat([k, v], -1)
    left, right = read_window(options.window, options.causal)
    scale = q.shape[-1] ** -0.5 if options.scale is None else options.scale
    if max(q.shape[-1], v.shape[-1]) > _WIDEST:
        call = Call(
            cu_q=cu_q, cu_k=cu_k, slopes=None, bias=None, sinks=None, seed=None, descales=None, longest_q=q.shape[-3],
            longest_k=k.shape[-3], left=left, right=right, scale=scale, softcap=options.softcap, dropout=0.0,
        )  # fmt: skip
        if cu_q is None:
            return reference(q, k, v, call)[:2]
        out, lse, _ = reference(q[None], k[None], v[None], call)
        return out.squeeze(0), lse.squeeze(0)
    descales: Any = options.descales if q.element_size() == 1 else None
    result = ops.attention(
        q, k, v, window=(left, right), softcap=options.softcap, scale=scale, cu_seqlens=cu_q, cu_seqlens_k=cu_k,
        descales=descales, deterministic=options.deterministic, return_lse=with_lse,
    )  # fmt: skip
    return result if with_lse else (result, None)
