"""The ops of the mixers that attend to all of a document or a window: grouped, latent and convolutional attention."""

from halfstep.runs.plan.passes import ATTENTION, COMMUNICATION, Branch, Op, Passes, Work
from halfstep.spec.mixers.attention import AttentionSpec
from halfstep.spec.mixers.convolved import ConvolvedSpec
from halfstep.spec.mixers.latent import LatentSpec


def grouped(passes: Passes, mixer: AttentionSpec, sole: bool = True) -> Branch:
    """Unless it is the `sole` reader of the input, `qkv` is given the norm's output."""
    ops, heads, _, qkv = project(passes, mixer, sole)
    ops += _attend(passes, heads, mixer.head_dim, mixer.head_dim, qkv, mixer.window)
    if mixer.gated:
        out = passes.tokens * heads * mixer.head_dim * passes.width
        ops.append(passes.unfitted(Work(3 * out), Work(5 * out), scratch=3 * out))
    return Branch("mixer.qkv" if sole else None, ops + output(passes, shared=not mixer.gated))


def project(passes: Passes, mixer: AttentionSpec, sole: bool) -> tuple[list[Op], int, int, float]:
    """Up to the turned heads: the ops, the rank's query and KV heads, and the bytes of Q, K and V."""
    heads, head = passes.shape("mixer.out")[1] // mixer.head_dim, passes.tokens * mixer.head_dim * passes.width
    kv_heads = (passes.shape("mixer.qkv")[0] - heads * mixer.query_rows) // (2 * mixer.head_dim)
    projected, qkv = passes.tokens * passes.shape("mixer.qkv")[0] * passes.width, (heads + 2 * kv_heads) * head
    ops = [*passes.exchange(), *passes.linear("mixer.qkv", passes.tokens, pending=sole and passes.defers_norms)]
    if mixer.grouped:
        bare = not (mixer.qk_norm or passes.frozen or "mixer.qkv.bias" in passes.pieces)
        in_gemm = bare and passes.rates.hopper and passes.has_one_scale("mixer.qkv")
        rope = passes.moving(2 * projected * (not in_gemm), (2 + mixer.qk_norm) * projected, 0.35e-3)
        return [*ops, rope._replace(saved=projected * mixer.qk_norm)], heads, kv_heads, projected
    # V is a view, which keeps all of the projection. The parts' gradients are joined by copies.
    turned, joined = qkv - kv_heads * head, 2 * projected + 4 * heads * head * mixer.gated
    works = Work(2 * turned), Work((2 + mixer.qk_norm) * turned + joined)
    rope = passes.unfitted(*works, 6, saved=projected - kv_heads * head, scratch=projected + turned)
    return [*ops, rope], heads, kv_heads, qkv


def output(passes: Passes, shared: bool) -> list[Op]:
    """A mixer's last layer."""
    return [*passes.linear("mixer.out", passes.tokens, shared=shared), *passes.exchange()]


def latent(passes: Passes, mixer: LatentSpec) -> Branch:
    tokens, tensor = passes.tokens, passes.split.tensor
    heads, key_dim = passes.shape("mixer.out")[1] // mixer.v_dim, mixer.plain_dim + mixer.rotary_dim
    q, kv = (tokens * heads * size * passes.width for size in (key_dim, mixer.plain_dim + mixer.v_dim))
    ops = passes.linear("mixer.q_down", passes.held) if mixer.q_rank else passes.exchange()
    ops += passes.linear("mixer.q_up", tokens)
    ops += passes.linear("mixer.kv_down", passes.held, shared=bool(mixer.q_rank) or tensor.ranks == 1)
    ops += [*latent_norms(passes, mixer), *passes.linear("mixer.kv_up", tokens)]
    if mixer.rotary_dim:  # the keys are put together
        ops.append(passes.moving(3 * q + kv / 2, 3 * q + 1.5 * kv, 0.35e-3))
    ops += _attend(passes, heads, key_dim, mixer.v_dim, (2 if mixer.rotary_dim else 1) * q + kv, None)
    return Branch(None, ops + output(passes, shared=True))


def latent_norms(passes: Passes, mixer: LatentSpec) -> list[Op]:
    """With the tensor ranks' gather before them."""
    latents = passes.tokens * ((mixer.q_rank or 0) + mixer.kv_rank) * passes.width
    norms = passes.moving(4 * latents, 6 * latents + 3 * passes.stream, 0.8e-3)
    return [*passes.gather(latents, passes.split.tensor), norms._replace(saved=latents)]


def convolved(passes: Passes, mixer: ConvolvedSpec) -> Branch:
    width, context = mixer.head_dim, passes.split.context
    heads, channels = passes.shape("mixer.out")[1] // width, passes.shape("mixer.depthwise")[0]
    qkv, qk = (passes.tokens * size * passes.width for size in (passes.shape("mixer.qkv")[0], channels))
    ops = [*passes.exchange(), *passes.linear("mixer.qkv", passes.tokens, pending=passes.defers_norms)]
    rows = 1 if context.ranks == 1 else mixer.reach + 1  # a token's neighbours are fetched, and convolved with it
    if rows > 1:
        fetching = mixer.reach * passes.rates.sending(qkv, context) + passes.rates.moving(4 * rows * qkv)
        ops.append(Op(COMMUNICATION, fetching, fetching, host=0.5e-3 * mixer.reach))
    taps = rows * passes.tokens * channels * width * (mixer.depthwise_taps + mixer.grouped_taps - 1)
    works = Work(2 * rows * qkv, taps), Work(rows * (2 * qkv + 3 * qk), 2 * taps)
    ops.append(passes.unfitted(*works, 12, saved=rows * qkv * (not passes.frozen), scratch=2 * rows * qkv))
    # The turned keys stay beside those that have their temperature.
    keys = qkv - qk
    ops.append(passes.unfitted(Work(2 * qk + 6 * keys), Work(5 * qk + 12 * keys), 6, saved=rows * qk + keys))
    ops += _attend(passes, heads, width, width, qkv, mixer.window)
    return Branch("mixer.qkv", ops + output(passes, shared=True))


def _attend(passes: Passes, heads: int, key_dim: int, value_dim: int, qkv: float, window: int | None) -> list[Op]:
    """Over whole rows."""
    config, rates, context = passes.config, passes.rates, passes.split.context
    length, queries = config.data.seq_len, passes.tokens * heads
    reach = min(window or length, length)
    keys, out = reach - reach**2 / (2 * length), queries * value_dim * passes.width
    forward, backward = rates.attention(queries, keys, key_dim, value_dim, config.run.deterministic)
    if config.precision.attention and passes.recipe("mixer.out"):  # the portable backward pass, on half the bytes
        backward = rates.attention(queries, keys, key_dim, value_dim, True)[1]
        forward, qkv = forward + rates.moving(2.5 * qkv), qkv / 2
    kept, scratch = out + 4 * queries, qkv + out + 4 * queries * key_dim  # the last: Q's gradient in FP32
    ops = [Op(ATTENTION, forward, backward, 0, 0.9e-3, qkv + kept, scratch, kept)]
    if context.ranks > 1 and config.parallel.context_method == "ring":
        # Keys travel while attention runs, and each turn's results are merged in FP32.
        turns, pairs = context.ranks - 1, qkv - queries * key_dim * passes.width
        ring = turns * rates.sending(pairs, context)
        ops.append(Op(COMMUNICATION, max(ring - forward, 0), max(3 * ring - backward, 0)))
        merging = passes.moving(5 * turns * out, 5 * turns * qkv, 1.5e-3 * turns)
        ops.append(merging._replace(scratch=scratch + 2 * qkv + 4 * pairs))
    elif context.ranks > 1:
        swap = rates.all_to_all(qkv + out, context) + rates.moving(4 * (qkv + out))
        ops.append(Op(COMMUNICATION, swap, swap, host=1e-3, saved=out, scratch=scratch + qkv))
    return ops
