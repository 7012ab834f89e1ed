"""Decoding as its definition reads: write the new tokens, gather each sequence, attend. It never reads the device."""

import torch
from torch import Tensor

from halfstep.ops.backends import wide
from halfstep.ops.decode.call import Cache, Rotary, Scores, room


def reference(
    q: Tensor, k: Tensor | None, v: Tensor | None, cache: Cache, rotary: Rotary, scores: Scores
) -> tuple[Tensor, Tensor]:
    batch, queries = q.shape[:2]
    new = 0 if k is None else k.shape[1]
    order = torch.arange(batch, device=q.device)
    old = (torch.full_like(order, cache.length) if cache.lengths is None else cache.lengths.long())[:, None]
    row = (order if cache.rows is None else cache.rows.long())[:, None]
    start = torch.zeros_like(old) if cache.starts is None else cache.starts[:, None]
    slot = torch.arange(cache.length + new if cache.lengths is None else cache.capacity, device=q.device)
    held = (slot >= start) & (slot < old + new)

    page, offset = _address(cache, row, slot.expand(batch, -1))
    sound = (row >= 0) & (row < cache.row_count) & (start >= 0) & (start <= old)
    sound &= old <= room(cache, rotary, queries, new)
    sound &= ~(held & ((page < 0) | (page >= cache.keys.shape[0]))).any(1, keepdim=True)
    if k is not None and v is not None and k.numel():
        fresh = old + torch.arange(new, device=q.device)
        address = _address(cache, row, fresh.clamp(0, cache.capacity - 1))
        _append(cache.keys, _rotated(k, fresh, rotary), cache.k_descale, *address, sound[:, 0])
        _append(cache.values, wide(v), cache.v_descale, *address, sound[:, 0])

    token = torch.arange(queries, device=q.device)
    q = _rotated(q, old + token * int(rotary.ordered), rotary).to(q.dtype)
    ahead = slot - (old + new - queries + token)[:, :, None]
    visible = (
        held[:, None] & ((ahead >= -scores.left) | (scores.left < 0)) & ((ahead <= scores.right) | (scores.right < 0))
    )
    page = page.clamp(0, cache.keys.shape[0] - 1)
    keys, values = (
        _descaled(wide(stored[page, offset]), descale).masked_fill(~visible.any(1)[:, :, None, None], 0)
        for stored, descale in ((cache.keys, cache.k_descale), (cache.values, cache.v_descale))
    )
    out, lse = _attend(wide(q), keys, values, ahead, visible, scores)
    return out.where(sound[:, :, None, None], torch.nan).to(q.dtype), lse.where(sound[:, :, None], torch.nan).float()


def _address(cache: Cache, row: Tensor, slot: Tensor) -> tuple[Tensor, Tensor]:
    """The indices of slots along the first two axes of the caches."""
    row, size = row.clamp(0, cache.row_count - 1), cache.keys.shape[1]
    return (row.expand_as(slot), slot) if cache.table is None else (cache.table[row, slot // size].long(), slot % size)


def _descaled(x: Tensor, descale: Tensor | None) -> Tensor:
    return x if descale is None else x * descale[:, None, :, None]


def _rotated(x: Tensor, position: Tensor, rotary: Rotary) -> Tensor:
    x = wide(x)
    if rotary.cos is None or rotary.sin is None:
        return x
    positions, half = rotary.cos.shape
    cos, sin = (table[position.clamp(0, positions - 1)][:, :, None] for table in (rotary.cos, rotary.sin))
    axis, shape = (-1, (half, 2)) if rotary.interleaved else (-2, (2, half))
    first, second = x[..., : 2 * half].unflatten(-1, shape).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([turned.flatten(-2), x[..., 2 * half :]], -1)


def _append(stored: Tensor, x: Tensor, descale: Tensor | None, page: Tensor, offset: Tensor, sound: Tensor) -> None:
    if stored.element_size() == 1:
        largest = torch.finfo(stored.dtype).max
        x = (x if descale is None else x / descale[:, None, :, None]).clamp(-largest, largest)
    # An indexed write cannot skip a row. So an unsound sequence repeats the write of a sound one, or, if there is none,
    # puts back what was there.
    source = torch.arange(len(sound), device=x.device).where(sound, sound.int().argmax())
    page, offset = page[source].clamp(0, stored.shape[0] - 1), offset[source]
    stored[page, offset] = x[source].where(sound.any(), stored[page, offset].to(x.dtype)).to(stored.dtype)


def _attend(q: Tensor, k: Tensor, v: Tensor, ahead: Tensor, visible: Tensor, scores: Scores) -> tuple[Tensor, Tensor]:
    groups = (k.shape[2], q.shape[2] // k.shape[2])
    logits = torch.einsum("bqhgd,bkhd->bhgqk", q.unflatten(2, groups), k.to(q.dtype)).flatten(1, 2) * scores.scale
    if scores.softcap:
        logits = scores.softcap * torch.tanh(logits / scores.softcap)
    if scores.slopes is not None:
        logits = logits - scores.slopes[:, :, None, None] * ahead.abs()[:, None]
    logits = logits.masked_fill(~visible[:, None], -torch.inf)
    lse = logits.logsumexp(-1)
    if scores.sinks is not None:
        lse = torch.logaddexp(lse, scores.sinks[:, None].to(lse.dtype))
    weights = (logits - lse.masked_fill(lse.isneginf(), 0)[..., None]).exp()
    return torch.einsum("bhgqk,bkhd->bqhgd", weights.unflatten(1, groups), v.to(weights.dtype)).flatten(2, 3), lse
