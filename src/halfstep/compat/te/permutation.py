"""Sorts tokens by expert, and puts them back.

A `row_id_map` holds each assignment's row, or -1: `[tokens, experts]` for a mask, and `[top_k x tokens]` for indices.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from halfstep.compat.arguments import ArgumentError
from halfstep.compat.te.refusals import check_choice
from halfstep.ops import backends
from halfstep.ops.moe.dispatch import Dispatch, combine, gather

_MAP_TYPES = ("mask", "index")


def moe_permute(
    inp: Tensor, routing_map: Tensor, num_out_tokens: int = -1, max_token_num: int = -1, map_type: str = "mask"
) -> tuple[Tensor, Tensor]:
    """The rows of `inp` by expert and then by token, and the map for `moe_unpermute`.

    Rows past `num_out_tokens` are dropped. Without it a mask is counted on the host, which waits for the device.
    An index of -1 goes to no expert.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    rows, dispatch = _permute(inp, routing_map, int(num_out_tokens), map_type)
    return rows, dispatch.places if map_type == "mask" else dispatch.places.T.flatten()


def moe_permute_with_probs(
    inp: Tensor, probs: Tensor, routing_map: Tensor, num_out_tokens: int = -1
) -> tuple[Tensor, Tensor, Tensor]:
    """`moe_permute` by a mask, with each row's probability between its two results."""
    rows, dispatch = _permute(inp, routing_map, int(num_out_tokens), "mask")
    return rows, _of_rows("probs", probs, dispatch), dispatch.places


def moe_unpermute(
    inp: Tensor, row_id_map: Tensor, merging_probs: Tensor | None = None, restore_shape: Sequence[int] | None = None,
    map_type: str = "mask", probs: Tensor | None = None,
) -> Tensor:  # fmt: skip
    """Adds up each token's rows, weighted by `merging_probs`, whose older name is `probs`.

    A map of indices does not say how many tokens there are. Without probabilities its rows come back unmerged, as in
    Transformer Engine: every token's first choice, then every token's second.
    """
    check_choice("map_type", map_type, _MAP_TYPES)
    if probs is not None and merging_probs is not None:
        raise ArgumentError("probs is the older name of merging_probs: give only one")
    weights = probs if merging_probs is None else merging_probs
    _check_rows(inp)
    if row_id_map.dim() != (2 if map_type == "mask" else 1) or row_id_map.is_floating_point():
        raise ArgumentError(f"row_id_map must be the one that moe_permute returned for map_type={map_type!r}")
    places = row_id_map.int()
    if map_type == "index":
        if weights is not None and (weights.dim() != 2 or weights.numel() != places.numel()):
            raise ArgumentError(f"merging_probs must be [tokens, top_k], like the indices, not {tuple(weights.shape)}")
        places = places[:, None] if weights is None else places.reshape(weights.shape[::-1]).T
    if restore_shape is not None and tuple(restore_shape) != (shape := (places.shape[0], inp.shape[1])):
        raise ArgumentError(f"restore_shape is {tuple(restore_shape)}, but these arguments give {shape}")
    dispatch = _dispatch(places, inp.shape[0])
    rows = inp if weights is None else inp * backends.wide(_of_rows("merging_probs", weights, dispatch))[:, None]
    return combine(rows, dispatch, None, "auto").to(inp.dtype)


def _permute(inp: Tensor, routing_map: Tensor, rows: int, map_type: str) -> tuple[Tensor, Dispatch]:
    _check_rows(inp)
    if routing_map.dim() != 2 or routing_map.shape[0] != inp.shape[0] or routing_map.is_floating_point():
        raise ArgumentError(
            f"routing_map must be a matrix of integers with a row for each of the {inp.shape[0]} tokens, "
            f"not {routing_map.dtype} of shape {tuple(routing_map.shape)}"
        )
    if map_type == "index" and routing_map.dtype == torch.bool:
        raise ArgumentError("routing_map is a mask of booleans, so it needs map_type='mask'")
    if (most := routing_map.numel()) >= 2**31:
        raise ArgumentError(f"routing_map has {most:,} entries, too many for an int32 row_id_map")
    if rows > most:
        raise ArgumentError(f"num_out_tokens is {rows}, but routing_map has only {most} entries")
    if map_type == "index":
        order = routing_map.flatten().argsort(stable=True)
        # Negative indices sort first, and get no row.
        ranks = (routing_map.flatten()[order] >= 0).cumsum(0, dtype=torch.int32) - 1
        places_TK = torch.empty_like(ranks).scatter_(0, order, ranks).view_as(routing_map)
        dispatch = _dispatch(places_TK, max(rows, 0) or most)
    else:
        chosen_ET = routing_map.T != 0
        places_ET = chosen_ET.flatten().cumsum(0, dtype=torch.int32).view_as(chosen_ET) * chosen_ET - 1
        dispatch = _dispatch(places_ET.T, int(chosen_ET.sum()) if rows < 0 else rows)
    return gather(inp, dispatch, "auto").masked_fill(_spare(dispatch)[:, None], 0), dispatch


def _dispatch(places_TK: Tensor, rows: int) -> Dispatch:
    """Of `rows` rows: later ones are dropped, and those that nothing fills come last. It sees them as one expert's."""
    places_TK = places_TK.where(places_TK < rows, -1).contiguous()
    assignments = torch.arange(places_TK.numel(), device=places_TK.device)
    order = assignments.new_zeros(rows + 1).scatter_(0, places_TK.flatten().long() + 1, assignments)[1:]
    filled = (places_TK >= 0).sum(dtype=torch.int32)
    return Dispatch(filled[None], (order // max(places_TK.shape[1], 1)).int(), order, places_TK)


def _spare(dispatch: Dispatch) -> Tensor:
    return torch.arange(len(dispatch.order), device=dispatch.order.device) >= dispatch.offsets


def _of_rows(name: str, probs: Tensor, dispatch: Dispatch) -> Tensor:
    if probs.shape != dispatch.places.shape:
        raise ArgumentError(f"{name} must have the shape {tuple(dispatch.places.shape)}, not {tuple(probs.shape)}")
    return probs.flatten().index_select(0, dispatch.order).masked_fill(_spare(dispatch), 0)


def _check_rows(inp: Tensor) -> None:
    if inp.dim() != 2 or not inp.is_floating_point() or inp.element_size() < 2:
        raise ArgumentError(f"inp must be a matrix of unquantized floats, not {inp.dtype} of shape {tuple(inp.shape)}")
