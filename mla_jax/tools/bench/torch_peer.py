"""Runs the baselines in PyTorch, whose tensors then take the place of their arrays."""

import functools
import time
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
import torch
from jax import Array
from torch import ScriptObject, Tensor

from mla_jax.runtime import timing
from mla_jax.runtime.programs import Call
from mla_jax.runtime.types import FP8, INT8
from mla_jax.tools.bench.libraries import Jax, Linear, Tree
from pallas_kernels.common.tile_math import bits_dtype

_SPIN_SECONDS = 0.05


class Torch(Jax):
    """PyTorch's own operators, on a GPU."""

    xp = torch
    device = "cuda"

    def __init__(self) -> None:
        super().__init__(self.device)

    def step(self, call: Call) -> Callable[..., object]:
        """One layer, as a function of the loaded arguments."""
        return functools.partial(call.function, self)

    def timer(self, call: Call, layers: int) -> timing.Timed:
        """The counterpart of `JaxProgram`. On a GPU it is a CUDA graph, which leaves Python out."""
        step, copies = self.step(call), [self.load(call.arguments) for _ in range(layers)]

        def run() -> list[object]:
            with torch.inference_mode():
                return [step(*arguments) for arguments in copies]

        if self.device == "cpu":
            return functools.partial(_then_rest, timing.per_step(run, lambda _: None, layers))
        run()  # Libraries must have set themselves up before a capture.
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run()
        # A graph holds only addresses, so this function keeps the tensors alive.
        return timing.per_step(
            lambda: (graph.replay(), copies, results), lambda _: torch.cuda.synchronize(), layers
        )

    def load(self, tree: Tree) -> Tree:
        def load_node(node: Linear | Array) -> Linear | ScriptObject | Tensor:
            return self.load_linear(node) if isinstance(node, Linear) else self.load_array(node)

        return jax.tree.map(load_node, tree, is_leaf=lambda node: isinstance(node, Linear))

    def load_linear(self, linear: Linear) -> Linear | ScriptObject:
        return jax.tree.map(self.load_array, linear)

    def load_array(self, array: Array) -> Tensor:
        """PyTorch takes no bfloat16 or fp8 from NumPy, so the bits go over as integers."""
        bits = torch.tensor(np.asarray(array).view(bits_dtype(array.dtype)), device=self.device)
        tensor = self.view(bits, str(array.dtype))
        return self.cast(tensor, self.floats) if array.dtype == jnp.bfloat16 else tensor

    def cast(self, x: Tensor, dtype: str) -> Tensor:
        return x.to(getattr(torch, dtype))

    def view(self, x: Tensor, dtype: str) -> Tensor:
        return x.view(getattr(torch, dtype))

    def put(self, cache: Tensor, slots: Tensor, rows: Tensor) -> Tensor:
        cache[slots] = rows
        return cache

    def rms_norm(self, x: Tensor) -> Tensor:
        return torch.nn.functional.rms_norm(x, x.shape[-1:], eps=1e-6)

    def softmax(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def top_k(self, x: Tensor, k: int) -> Tensor:
        return torch.topk(x, k, sorted=False).indices

    def count(self, stop: int) -> Tensor:
        return torch.arange(stop, device=self.device)

    def multiply_floats(self, x: Tensor, weight: Tensor) -> Tensor:
        return x @ weight.T

    def multiply_codes(self, codes: Tensor, weight: Tensor) -> Tensor:
        rows = len(codes)
        if rows <= 16:  # cuBLAS takes no fewer than 17.
            codes = torch.nn.functional.pad(codes, (0, 0, 0, 32 - rows))
        return torch._int_mm(codes, weight.T)[:rows]

    def scaled_product(self, codes: Tensor, step: Tensor, linear: Linear) -> Tensor:
        if codes.dtype == torch.int8:
            return super().scaled_product(codes, step, linear)
        assert linear.scale is not None
        return torch._scaled_mm(
            codes, linear.weight.T, step, linear.scale[None], out_dtype=torch.bfloat16
        )

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        by_head = (x.swapaxes(0, 1)[None] for x in (q, k, v))
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(*by_head, is_causal=True, scale=scale)[0].swapaxes(0, 1)


class TorchOnCpu(Torch):
    """Prepacked int8, which quantises its input to 7 bits with one scale. fp8 is widened ahead.

    Without VNNI and AMX, PyTorch's other int8 products are many times slower.
    """

    device = "cpu"

    def __init__(self) -> None:
        super().__init__()
        # bfloat16 is five times as fast as float32 with instructions for it, and else far slower.
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16")
        self.floats = "bfloat16" if has_bfloat16 else "float32"

    def load_linear(self, linear: Linear) -> Linear | ScriptObject:
        loaded = jax.tree.map(self.load_array, linear)
        if linear.weight.dtype == FP8:
            return Linear(self.cast(loaded.weight.float() * loaded.scale[:, None], self.floats))
        if linear.weight.dtype != INT8:
            return loaded
        scale = loaded.scale if linear.affine is None else loaded.scale / loaded.affine[0]
        codes = torch._make_per_channel_quantized_tensor(
            loaded.weight, scale.double(), torch.zeros(len(scale), dtype=torch.long), 0
        )
        return torch.ops.quantized.linear_prepack(codes)

    def linear(self, x: Tensor, linear: Linear | ScriptObject) -> Tensor:
        if isinstance(linear, Linear):
            return super().linear(x, linear)
        return torch.ops.quantized.linear_dynamic(self.cast(x, "float32"), linear, True)

    def causal_attention(self, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        """The CPU's flash attention wants v as wide as k."""
        padded = torch.nn.functional.pad(v, (0, k.shape[2] - v.shape[2]))
        return super().causal_attention(q, k, padded, scale)[..., : v.shape[2]]


def for_platform(platform: str) -> Torch | None:
    if platform == "cpu":
        return TorchOnCpu()
    return Torch() if torch.cuda.is_available() else None


def _then_rest(timed: timing.Timed) -> float:
    """PyTorch's threads spin for a while after their work, which would slow the next contender."""
    seconds = timed()
    time.sleep(_SPIN_SECONDS)
    return seconds
