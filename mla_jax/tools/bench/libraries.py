"""What the baselines need of an array library, done the fastest way that each library offers."""

from types import ModuleType
from typing import Literal, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from pallas_kernels.common.tile_math import bits_dtype, dot

Tree = TypeVar("Tree")

CODE_LIMITS = {"int8": 127, "float8_e4m3fn": 448}


class Linear(NamedTuple):
    """A projection's arrays. Float weights have no others."""

    weight: Array  # [out, in]
    scale: Array | None = None  # [out]
    affine: Array | None = None  # A static quantiser has a scale and an offset.
    code_bias: Array | None = None  # int32 [out], which cancels the offset


class Jax:
    """`jax.numpy`. `torch_peer` has subclasses, so dtypes go by the names that both share."""

    xp: ModuleType = jnp
    floats = "bfloat16"

    def __init__(self, platform: str) -> None:
        self.platform = platform

    def load(self, tree: Tree) -> Tree:
        """A copy of JAX arrays, as this library takes them."""
        return jax.device_put(tree, may_alias=False)

    def cast(self, x: Array, dtype: str) -> Array:
        return x.astype(dtype)

    def view(self, x: Array, dtype: str) -> Array:
        return lax.bitcast_convert_type(x, dtype)

    def put(self, cache: Array, slots: Array, rows: Array) -> Array:
        """Whole rows, since XLA would copy a TPU's cache to write a part of each."""
        rows = jnp.pad(rows, [(0, 0), (0, cache.shape[1] - rows.shape[1])])
        return cache.at[slots].set(rows, unique_indices=True)

    def rms_norm(self, x: Array) -> Array:
        x = self.cast(x, "float32")
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def softmax(self, x: Array) -> Array:
        return jax.nn.softmax(x, -1)

    def top_k(self, x: Array, k: int) -> Array:
        return lax.top_k(x, k)[1]

    def count(self, stop: int) -> Array:
        return jnp.arange(stop)

    def to_codes(self, x: Array, dtype: str) -> Array:
        x = self.xp.clip(x, -CODE_LIMITS[dtype], CODE_LIMITS[dtype])
        return self.cast(self.xp.round(x) if dtype == "int8" else x, dtype)

    def to_bits(self, x: Array, dtype: str) -> Array:
        """Caches hold integers, which every backend updates in place."""
        return self.view(x, str(bits_dtype(dtype)))

    def linear(self, x: Array, linear: Linear) -> Array:
        if linear.scale is None:
            return self.multiply_floats(self.cast(x, self.floats), linear.weight)
        x, dtype = self.cast(x, "float32"), str(linear.weight.dtype).removeprefix("torch.")
        if linear.affine is not None and linear.code_bias is not None:
            codes = self.to_codes(x / linear.affine[0] + linear.affine[1], dtype)
            return (self.multiply_codes(codes, linear.weight) + linear.code_bias) * linear.scale
        step = self.xp.amax(abs(x), -1)[:, None] / CODE_LIMITS[dtype]
        return self.scaled_product(self.to_codes(x / step, dtype), step, linear)

    def multiply_floats(self, x: Array, weight: Array) -> Array:
        """On a CPU, XLA's fast bfloat16 product is the one that gives float32."""
        return dot(x, weight) if self.platform == "cpu" else x @ weight.T

    def multiply_codes(self, codes: Array, weight: Array) -> Array:
        return dot(codes, weight)

    def scaled_product(self, codes: Array, step: Array, linear: Linear) -> Array:
        assert linear.scale is not None
        return self.multiply_codes(codes, linear.weight) * linear.scale * step

    def causal_attention(self, q: Array, k: Array, v: Array, scale: float) -> Array:
        """Each is `[tokens, heads, width]`. JAX's own attention wants v as wide as k."""
        if self.platform == "cpu":
            return _head_by_head(q, k, v, scale)
        padded = jnp.pad(v, [(0, 0), (0, 0), (0, k.shape[2] - v.shape[2])])
        implementation: Literal["cudnn", "xla"] = "cudnn" if self.platform == "gpu" else "xla"
        out = jax.nn.dot_product_attention(
            q, k, padded, scale=scale, is_causal=True, implementation=implementation
        )
        return out[..., : v.shape[2]]


def _head_by_head(q: Array, k: Array, v: Array, scale: float) -> Array:
    """On a CPU this is over twice as fast as `jax.nn.dot_product_attention`."""

    def attend(head: list[Array]) -> Array:
        q, k, v = head
        scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T * scale, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    heads = [x.swapaxes(0, 1).astype("float32") for x in (q, k, v)]
    return lax.map(attend, heads).astype(q.dtype).swapaxes(0, 1)
