"""What the baselines need of an array library, done the fastest way that each library offers."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from mla_jax.checks import FP8, INT8
from pallas_kernels.tile_math import bits_dtype, dot

CODE_LIMITS = {"int8": 127, "float8_e4m3fn": 448}


class Linear(NamedTuple):
    """A projection's arrays. Float weights have no others."""

    weight: Any  # [out, in]
    scale: Any = None  # [out]
    affine: Any = None  # A static quantiser has a scale and an offset.
    code_bias: Any = None  # int32 [out], which cancels the offset


class Jax:
    """`jax.numpy`. Dtypes go by name, since PyTorch has the same names."""

    xp: Any = jnp
    floats = "bfloat16"

    def __init__(self, platform: str) -> None:
        self.platform = platform

    def load(self, tree: Any) -> Any:
        """A copy of JAX arrays, as this library takes them."""
        return jax.device_put(tree, may_alias=False)

    def cast(self, x: Any, dtype: str) -> Any:
        return x.astype(dtype)

    def view(self, x: Any, dtype: str) -> Any:
        return lax.bitcast_convert_type(x, dtype)

    def put(self, cache: Any, slots: Any, rows: Any) -> Any:
        """Whole rows, since XLA would copy a TPU's cache to write a part of each."""
        rows = jnp.pad(rows, [(0, 0), (0, cache.shape[1] - rows.shape[1])])
        return cache.at[slots].set(rows, unique_indices=True)

    def rms_norm(self, x: Any) -> Any:
        x = self.cast(x, "float32")
        return x * lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)

    def softmax(self, x: Any) -> Any:
        return jax.nn.softmax(x, -1)

    def to_codes(self, x: Any, dtype: str) -> Any:
        x = self.xp.clip(x, -CODE_LIMITS[dtype], CODE_LIMITS[dtype])
        return self.cast(self.xp.round(x) if dtype == "int8" else x, dtype)

    def to_bits(self, x: Any, dtype: str) -> Any:
        """Caches hold integers, which every backend updates in place."""
        return self.view(x, str(bits_dtype(dtype)))

    def linear(self, x: Any, linear: Linear) -> Any:
        if linear.scale is None:
            return self.cast(x, self.floats) @ linear.weight.T
        x, dtype = self.cast(x, "float32"), str(linear.weight.dtype).removeprefix("torch.")
        if linear.affine is not None:
            codes = self.to_codes(x / linear.affine[0] + linear.affine[1], dtype)
            return (self.multiply_codes(codes, linear.weight) + linear.code_bias) * linear.scale
        step = self.xp.amax(abs(x), -1)[:, None] / CODE_LIMITS[dtype]
        return self.scaled_product(self.to_codes(x / step, dtype), step, linear)

    def multiply_codes(self, codes: Any, weight: Any) -> Any:
        return dot(codes, weight)

    def scaled_product(self, codes: Any, step: Any, linear: Linear) -> Any:
        return self.multiply_codes(codes, linear.weight) * linear.scale * step

    def causal_attention(self, q: Any, k: Any, v: Any, scale: float) -> Any:
        """Each is `[tokens, heads, width]`. JAX wants v as wide as k."""
        padded = jnp.pad(v, [(0, 0), (0, 0), (0, k.shape[2] - v.shape[2])])
        implementation: Any = "cudnn" if self.platform == "gpu" else "xla"
        out = jax.nn.dot_product_attention(
            q, k, padded, scale=scale, is_causal=True, implementation=implementation
        )
        return out[..., : v.shape[2]]


class Torch(Jax):
    """PyTorch's own operators, on a GPU."""

    device = "cuda"

    def __init__(self) -> None:
        import torch

        self.xp = torch

    def load(self, tree: Any) -> Any:
        def load_node(node: Any) -> Any:
            return self.load_linear(node) if isinstance(node, Linear) else self.load_array(node)

        return jax.tree.map(load_node, tree, is_leaf=lambda node: isinstance(node, Linear))

    def load_linear(self, linear: Linear) -> Any:
        return jax.tree.map(self.load_array, linear)

    def load_array(self, array: Any) -> Any:
        """PyTorch takes no bfloat16 or fp8 from NumPy, so the bits go over as integers."""
        bits = self.xp.tensor(np.asarray(array).view(bits_dtype(array.dtype)), device=self.device)
        tensor = self.view(bits, str(array.dtype))
        return self.cast(tensor, self.floats) if array.dtype == jnp.bfloat16 else tensor

    def cast(self, x: Any, dtype: str) -> Any:
        return x.to(getattr(self.xp, dtype))

    def view(self, x: Any, dtype: str) -> Any:
        return x.view(getattr(self.xp, dtype))

    def put(self, cache: Any, slots: Any, rows: Any) -> Any:
        cache[slots] = rows
        return cache

    def rms_norm(self, x: Any) -> Any:
        return self.xp.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def softmax(self, x: Any) -> Any:
        return x.softmax(-1)

    def multiply_codes(self, codes: Any, weight: Any) -> Any:
        rows = len(codes)
        if rows <= 16:  # cuBLAS takes no fewer than 17.
            codes = self.xp.nn.functional.pad(codes, (0, 0, 0, 32 - rows))
        return self.xp._int_mm(codes, weight.T)[:rows]

    def scaled_product(self, codes: Any, step: Any, linear: Linear) -> Any:
        if codes.dtype == self.xp.int8:
            return super().scaled_product(codes, step, linear)
        return self.xp._scaled_mm(
            codes, linear.weight.T, step, linear.scale[None], out_dtype=self.xp.bfloat16
        )

    def causal_attention(self, q: Any, k: Any, v: Any, scale: float) -> Any:
        by_head = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        attend = self.xp.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=True, scale=scale)[0].swapaxes(0, 1)


class TorchOnCpu(Torch):
    """Prepacked int8, which quantises its input to 7 bits with one scale. The rest is float32.

    Without VNNI and AMX, PyTorch's other int8 and bfloat16 products are many times slower.
    """

    device = "cpu"
    floats = "float32"

    def load_linear(self, linear: Linear) -> Any:
        torch, loaded = self.xp, super().load_linear(linear)
        if linear.weight.dtype == FP8:
            return Linear(loaded.weight.float() * loaded.scale[:, None])
        if linear.weight.dtype != INT8:
            return loaded
        scale = loaded.scale if linear.affine is None else loaded.scale / loaded.affine[0]
        codes = torch._make_per_channel_quantized_tensor(
            loaded.weight, scale.double(), torch.zeros(len(scale), dtype=torch.long), 0
        )
        return torch.ops.quantized.linear_prepack(codes)

    def linear(self, x: Any, linear: Any) -> Any:
        if isinstance(linear, Linear):
            return super().linear(x, linear)
        return self.xp.ops.quantized.linear_dynamic(self.cast(x, "float32"), linear, True)

    def causal_attention(self, q: Any, k: Any, v: Any, scale: float) -> Any:
        """The CPU's flash attention wants v as wide as k."""
        padded = self.xp.nn.functional.pad(v, (0, k.shape[2] - v.shape[2]))
        return super().causal_attention(q, k, padded, scale)[..., : v.shape[2]]
