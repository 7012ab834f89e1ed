"""The arithmetic that the portable and the Hopper kernels share. Logits are in base 2, the GPU's own."""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)
LN_2 = tl.constexpr(0.6931471805599453)


@triton.jit
def normalise(peak, mass, gain, Sinks, head):
    """Each row's natural LSE, and the factor for its sum of values, from weights of exp2(logit - peak)."""
    lse, share = peak + tl.log2(mass), gain / mass
    if Sinks is not None:
        sink = tl.load(Sinks + head) * LOG2_E
        top = tl.maximum(tl.maximum(lse, sink), -3e38)
        total = top + tl.log2(tl.exp2(lse - top) + tl.exp2(sink - top))
        lse, share = total, share * tl.exp2(lse - total)
    return lse * LN_2, tl.where(mass == 0, 0.0, share)


@triton.jit
def as_base(lse):
    """What the backward pass takes from each logit. Infinity gives no weight to a row that sees no key."""
    return tl.where(lse == -float("inf"), float("inf"), lse * LOG2_E)
