"""What the baselines need of an array library, done the fastest way that each library offers."""

from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mla_jax.runtime.types import FP8, INT8
from pallas_kernels.common.tile_math import bits_dtype, dot
from pallas_kernels.common.types import PyTree

# A JAX array or a PyTorch tensor. PyTorch is optional, so its type cannot be named.
AnyArray: TypeAlias = Any

CODE_LIMITS = {"int8": 127, "float8_e4m3fn": 448}


class Linear(NamedTuple):
    """A projection's arrays. Float weights have no others."""

    weight: AnyArray  # [out, in]
    scale: AnyArray = None  # [out]
    affine: AnyArray = None  # A static quantiser has a scale and an offset.
    code_bias: AnyArray = None  # int32 [out], which cancels the offset


class Jax:
    """`jax.numpy`. Dtypes go by name, since PyTorch has the same names."""

    xp: Any = jnp
    floats = "bfloat16"

    def __init__(self, platform: str) -> None:
        self.platform = platform

    def load(self, tree: PyTree) -> PyTree:
        """A copy of JAX arrays, as this library takes them."""
        return jax.device_put(tree, may_alias=False)

    def cast(self, x: AnyArray, dtype: str) -> AnyArray:
        return x.astype(dtype)

    def view(self, x: AnyArray, dtype: str) -> AnyArray:
        return lax.bitcast_convert_type(x, dtype)

    def put(self, cache: AnyArray, slots: AnyArray, rows: AnyArray) -> AnyArray:
        """Whole rows, since XLA would copy a TPU's cache to write a part of each."""
        rows = jnp.pad(rows, [(0, 0), (0, cache.shape[1] - rows.shape[1])])
        return cache.at[slots].set(rows, unique_indices=True)

    def rms_norm(self, x: AnyArray) -> AnyArray:
        x = self.cast(x, "float32")
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def softmax(self, x: AnyArray) -> AnyArray:
        return jax.nn.softmax(x, -1)

    def top_k(self, x: AnyArray, k: int) -> AnyArray:
        return lax.top_k(x, k)[1]

    def count(self, stop: int) -> AnyArray:
        return jnp.arange(stop)

    def to_codes(self, x: AnyArray, dtype: str) -> AnyArray:
        x = self.xp.clip(x, -CODE_LIMITS[dtype], CODE_LIMITS[dtype])
        return self.cast(self.xp.round(x) if dtype == "int8" else x, dtype)

    def to_bits(self, x: AnyArray, dtype: str) -> AnyArray:
        """Caches hold integers, which every backend updates in place."""
        return self.view(x, str(bits_dtype(dtype)))

    def linear(self, x: AnyArray, linear: Linear) -> AnyArray:
        if linear.scale is None:
            return self.multiply_floats(self.cast(x, self.floats), linear.weight)
        x, dtype = self.cast(x, "float32"), str(linear.weight.dtype).removeprefix("torch.")
        if linear.affine is not None:
            codes = self.to_codes(x / linear.affine[0] + linear.affine[1], dtype)
            return (self.multiply_codes(codes, linear.weight) + linear.code_bias) * linear.scale
        step = self.xp.amax(abs(x), -1)[:, None] / CODE_LIMITS[dtype]
        return self.scaled_product(self.to_codes(x / step, dtype), step, linear)

    def multiply_floats(self, x: AnyArray, weight: AnyArray) -> AnyArray:
        """On a CPU, XLA's fast bfloat16 product is the one that gives float32."""
        return dot(x, weight) if self.platform == "cpu" else x @ weight.T

    def multiply_codes(self, codes: AnyArray, weight: AnyArray) -> AnyArray:
        return dot(codes, weight)

    def scaled_product(self, codes: AnyArray, step: AnyArray, linear: Linear) -> AnyArray:
        return self.multiply_codes(codes, linear.weight) * linear.scale * step

    def causal_attention(self, q: AnyArray, k: AnyArray, v: AnyArray, scale: float) -> AnyArray:
        """Each is `[tokens, heads, width]`. JAX's own attention wants v as wide as k."""
        if self.platform == "cpu":
            return _head_by_head(q, k, v, scale)
        padded = jnp.pad(v, [(0, 0), (0, 0), (0, k.shape[2] - v.shape[2])])
        implementation: Any = "cudnn" if self.platform == "gpu" else "xla"
        out = jax.nn.dot_product_attention(
            q, k, padded, scale=scale, is_causal=True, implementation=implementation
        )
        return out[..., : v.shape[2]]


def _head_by_head(q: AnyArray, k: AnyArray, v: AnyArray, scale: float) -> AnyArray:
    """On a CPU this is over twice as fast as `jax.nn.dot_product_attention`."""

    def attend(head: list[AnyArray]) -> AnyArray:
        q, k, v = head
        scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T * scale, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    heads = [x.swapaxes(0, 1).astype("float32") for x in (q, k, v)]
    return lax.map(attend, heads).astype(q.dtype).swapaxes(0, 1)


class Torch(Jax):
    """PyTorch's own operators, on a GPU."""

    device = "cuda"

    def __init__(self) -> None:
        import torch

        self.xp = torch

    def load(self, tree: PyTree) -> PyTree:
        def load_node(node: Linear | AnyArray) -> AnyArray:
            return self.load_linear(node) if isinstance(node, Linear) else self.load_array(node)

        return jax.tree.map(load_node, tree, is_leaf=lambda node: isinstance(node, Linear))

    def load_linear(self, linear: Linear) -> AnyArray:
        return jax.tree.map(self.load_array, linear)

    def load_array(self, array: AnyArray) -> AnyArray:
        """PyTorch takes no bfloat16 or fp8 from NumPy, so the bits go over as integers."""
        bits = self.xp.tensor(np.asarray(array).view(bits_dtype(array.dtype)), device=self.device)
        tensor = self.view(bits, str(array.dtype))
        return self.cast(tensor, self.floats) if array.dtype == jnp.bfloat16 else tensor

    def cast(self, x: AnyArray, dtype: str) -> AnyArray:
        return x.to(getattr(self.xp, dtype))

    def view(self, x: AnyArray, dtype: str) -> AnyArray:
        return x.view(getattr(self.xp, dtype))

    def put(self, cache: AnyArray, slots: AnyArray, rows: AnyArray) -> AnyArray:
        cache[slots] = rows
        return cache

    def rms_norm(self, x: AnyArray) -> AnyArray:
        return self.xp.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def softmax(self, x: AnyArray) -> AnyArray:
        return x.softmax(-1)

    def top_k(self, x: AnyArray, k: int) -> AnyArray:
        return self.xp.topk(x, k, sorted=False).indices

    def count(self, stop: int) -> AnyArray:
        return self.xp.arange(stop, device=self.device)

    def multiply_floats(self, x: AnyArray, weight: AnyArray) -> AnyArray:
        return x @ weight.T

    def multiply_codes(self, codes: AnyArray, weight: AnyArray) -> AnyArray:
        rows = len(codes)
        if rows <= 16:  # cuBLAS takes no fewer than 17.
            codes = self.xp.nn.functional.pad(codes, (0, 0, 0, 32 - rows))
        return self.xp._int_mm(codes, weight.T)[:rows]

    def scaled_product(self, codes: AnyArray, step: AnyArray, linear: Linear) -> AnyArray:
        if codes.dtype == self.xp.int8:
            return super().scaled_product(codes, step, linear)
        return self.xp._scaled_mm(
            codes, linear.weight.T, step, linear.scale[None], out_dtype=self.xp.bfloat16
        )

    def causal_attention(self, q: AnyArray, k: AnyArray, v: AnyArray, scale: float) -> AnyArray:
        by_head = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        attend = self.xp.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=True, scale=scale)[0].swapaxes(0, 1)


class TorchOnCpu(Torch):
    """Prepacked int8, which quantises its input to 7 bits with one scale. fp8 is widened ahead.

    Without VNNI and AMX, PyTorch's other int8 products are many times slower.
    """

    device = "cpu"

    def __init__(self) -> None:
        super().__init__()
        # bfloat16 is five times as fast as float32 with instructions for it, and else far slower.
        has_bfloat16 = self.xp.cpu.get_capabilities().get("avx512_bf16")
        self.floats = "bfloat16" if has_bfloat16 else "float32"

    def load_linear(self, linear: Linear) -> AnyArray:
        torch, loaded = self.xp, super().load_linear(linear)
        if linear.weight.dtype == FP8:
            return Linear(self.cast(loaded.weight.float() * loaded.scale[:, None], self.floats))
        if linear.weight.dtype != INT8:
            return loaded
        scale = loaded.scale if linear.affine is None else loaded.scale / loaded.affine[0]
        codes = torch._make_per_channel_quantized_tensor(
            loaded.weight, scale.double(), torch.zeros(len(scale), dtype=torch.long), 0
        )
        return torch.ops.quantized.linear_prepack(codes)

    def linear(self, x: AnyArray, linear: Any) -> AnyArray:
        if isinstance(linear, Linear):
            return super().linear(x, linear)
        return self.xp.ops.quantized.linear_dynamic(self.cast(x, "float32"), linear, True)

    def causal_attention(self, q: AnyArray, k: AnyArray, v: AnyArray, scale: float) -> AnyArray:
        """The CPU's flash attention wants v as wide as k."""
        padded = self.xp.nn.functional.pad(v, (0, k.shape[2] - v.shape[2]))
        return super().causal_attention(q, k, padded, scale)[..., : v.shape[2]]
