"""Scaled dot-product attention over whole rows or packed documents."""

from torch import Tensor

from halfstep.ops import backends
from halfstep.ops.attention import builtin
from halfstep.ops.attention.call import describe
from halfstep.ops.attention.reference import reference


def attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    window: tuple[int, int] = (-1, -1),
    scale: float | None = None,
    cu_seqlens: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen: int | None = None,
    max_seqlen_k: int | None = None,
    backend: str = "auto",
) -> Tensor:
    """Attention over `[B, S, H, D]`, or over `[T, H, D]` with the int32 boundaries `cu_seqlens`.

    K and V may have fewer heads than Q. The last query lines up with the last key. `window` is how many keys a
    query sees to the left and to the right of its own, with -1 for all. A query that sees no key gives 0.
    """
    call = describe(q, k, v, causal, window, scale, cu_seqlens, cu_seqlens_k, max_seqlen, max_seqlen_k)
    refusals = {name: refusal(q, k, v, call) for name, (refusal, _) in builtin.BACKENDS.items()}
    chosen = backends.choose("attention", backend, q, refusals)
    return (reference if chosen == "reference" else builtin.BACKENDS[chosen][1])(q, k, v, call)
