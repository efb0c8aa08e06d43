"""The scores of causal attention and their product with the values, by XLA or by cuDNN.

On Hopper, cuDNN takes the offsets of packed examples, and so each costs only its own length.
Otherwise a mask keeps them apart, which takes over twice the time of a row with one example.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax._src.cudnn import fused_attention_stablehlo as cudnn  # jax.nn takes no offsets

MOST_SCORES = 1 << 29  # that one deterministic call holds, at two bytes each
# XLA gives the gradient a whole row's scratch memory for each example that a row may hold.
MOST_OFFSETS = 64


class Sight(NamedTuple):
    """Which keys a query sees: those up to its own, within these limits."""

    window: int | None = None  # the most keys
    starts: jax.Array | None = None  # for each query of a packed row, its example's first key
    first: int | jax.Array = 0  # the first query's own key

    def mask(self, queries: int, keys: int) -> jax.Array:
        """Its shape is (rows, 1, queries, keys). Unpacked rows share one."""
        shape = 1, 1, queries, keys
        key = jax.lax.broadcasted_iota(jnp.int32, shape, 3)
        own = jax.lax.broadcasted_iota(jnp.int32, shape, 2) + self.first
        seen = key <= own
        if self.window and self.window < keys:
            seen &= key > own - self.window
        if self.starts is not None:
            seen &= key >= self.starts[:, None, :, None]
        return seen


def _by_xla(q: jax.Array, k: jax.Array, v: jax.Array, scale: float, sight: Sight) -> jax.Array:
    groups = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[-1])  # one for each key's head
    scores = jnp.einsum("bthgd,bshd->bhgts", groups, k, preferred_element_type=jnp.float32)
    seen = sight.mask(q.shape[1], k.shape[1])[:, None]
    shares = jax.nn.softmax(jnp.where(seen, scores * scale, -jnp.inf))
    return jnp.einsum("bhgts,bshd->bthgd", shares.astype(v.dtype), v).reshape(q.shape)


def _by_cudnn(scale: float, window: int | None, mask: jax.Array | None, qkv: Any) -> jax.Array:
    q, k, v = qkv
    return jax.nn.dot_product_attention(
        q,
        k,
        v,
        mask=mask,
        scale=scale,
        is_causal=True,
        # cuDNN takes no window beside a mask, so there the mask has it.
        local_window_size=(window - 1, 0) if window and mask is None else None,
        implementation="cudnn",
    )


def _by_offsets(scale: float, starts: jax.Array, most: int, qkv: Any) -> jax.Array:
    """No row has more than `most` examples, if its padding counts as one."""
    is_first = starts == jnp.arange(starts.shape[1])[None]
    numbers = jnp.cumsum(is_first, axis=1, dtype=jnp.int32)[:, None]
    sizes = jnp.sum(numbers == jnp.arange(1, most + 1)[None, :, None], axis=2, dtype=jnp.int32)
    offsets = jnp.where(sizes > 0, sizes.cumsum(1) - sizes, -1)
    offsets = jnp.pad(offsets, [(0, 0), (0, 1)], constant_values=-1)
    sizes = jnp.where(sizes > 0, sizes, -1)
    # Some versions of cuDNN give wrong gradients where offsets meet grouped heads.
    q, k, v = (jnp.repeat(x, qkv[0].shape[2] // x.shape[2], axis=2) for x in qkv)
    result: Any = cudnn.dot_product_attention(
        q,
        k,
        v,
        q_seqlen=sizes,
        kv_seqlen=sizes,
        q_offsets=offsets,
        kv_offsets=offsets,
        scale=scale,
        mask_type=cudnn.MaskType.PADDING_CAUSAL,
    )
    return result


def _largest_part(count: int, scores_of_one: int) -> int:
    most = max(1, min(count, MOST_SCORES // scores_of_one))
    return max(n for n in range(1, most + 1) if count % n == 0)


def _in_parts(attend: Any, mask: jax.Array | None, qkv: Any) -> jax.Array:
    """A few rows at a time; and if one is too long, a few of its keys' heads."""
    (rows, context, heads, width), kv_heads = qkv[0].shape, qkv[1].shape[2]
    count = _largest_part(rows, heads * context**2)
    parts = kv_heads // _largest_part(kv_heads, count * heads // kv_heads * context**2)

    def by_heads(part: Any) -> jax.Array:
        mask, qkv = part
        if parts == 1:
            return attend(mask, qkv)
        split = [jnp.moveaxis(x.reshape(count, context, parts, -1, width), 2, 0) for x in qkv]
        return jnp.moveaxis(jax.lax.map(functools.partial(attend, mask), split), 0, 2)

    by_rows = jax.tree.map(lambda x: x.reshape(-1, count, *x.shape[1:]), (mask, qkv))
    return jax.lax.map(by_heads, by_rows).reshape(qkv[0].shape)


@dataclasses.dataclass(frozen=True)
class Kernel:
    """cuDNN's attention wherever the card has it for these heads, and otherwise XLA's."""

    capability: float = 0.0  # the card's compute capability; 0 asks for XLA's everywhere
    deterministic: bool = False  # cuDNN's gradient then holds all the scores of a call
    most_examples: int | None = None  # in any packed row, if that is known

    @classmethod
    def of(cls, device: Any, deterministic: bool = False) -> "Kernel":
        return cls(float(getattr(device, "compute_capability", 0)), deterministic)

    def fuses(self, head_width: int, context: int, packed: bool) -> bool:
        generation = int(self.capability)
        # Only Hopper has the gradient for wider heads in every cuDNN that JAX takes.
        widest = 256 if generation == 9 else 128
        # On a B200 and its kin, cuDNN refuses a deterministic gradient where there is a mask.
        if packed and (context % 2 or (self.deterministic and generation == 10)):
            return False
        return generation >= 8 and head_width <= widest and head_width % 8 == 0 and context > 1

    def takes_offsets(self, head_width: int) -> bool:
        is_few = self.most_examples is not None and self.most_examples < MOST_OFFSETS
        return is_few and int(self.capability) == 9 and head_width <= 128 and not self.deterministic

    def __call__(
        self, q: jax.Array, k: jax.Array, v: jax.Array, scale: float, sight: Sight
    ) -> jax.Array:
        """Each array has the shape (rows, tokens, heads, features)."""
        (_, context, _, width), packed = q.shape, sight.starts is not None
        is_whole = q.dtype == jnp.bfloat16 and context == k.shape[1]
        if not (is_whole and self.fuses(width, context, packed)):
            return _by_xla(q, k, v, scale, sight)
        window = sight.window if sight.window and sight.window < context else None
        if sight.starts is not None and not window and self.takes_offsets(width):
            return _by_offsets(scale, sight.starts, (self.most_examples or 0) + 1, (q, k, v))
        attend = functools.partial(_by_cudnn, scale, window)
        mask = sight.mask(context, context) if packed else None
        return _in_parts(attend, mask, (q, k, v)) if self.deterministic else attend(mask, (q, k, v))
