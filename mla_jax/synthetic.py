"""Random weights and batches, for trying the ops without a checkpoint."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax import checks
from mla_jax.config import Config, check_config
from mla_jax.quantization import QUANTS, quantize
from mla_jax.weights import Weights, make_weights, matrix_shapes, norm_sizes

# Covers activations of unit variance to about 4.5 standard deviations.
_STATIC_INPUT = {"input_scale": 0.035, "input_offset": 3}


def random_weights(
    key: Array,
    config: Config,
    quant: str | None = None,
    *,
    dtype: DTypeLike = jnp.bfloat16,
    input_norm: bool = False,
) -> Weights:
    """Weights that keep inputs of unit variance near unit variance.

    Args:
      key: a JAX random key. One key gives the same underlying floats for every `quant`.
      config: the layer.
      quant: as for `quantize`, or `"int8_static"` for static asymmetric activations.
      dtype: of the weights that stay floats.
      input_norm: whether the ops apply an RMSNorm to x.
    """
    check_config(config)
    checks.one_of("quant", quant, (*QUANTS, "int8_static"))
    arrays = random_arrays(key, config, checks.dtype("dtype", dtype, checks.FLOATS), input_norm)
    if quant != "int8_static":
        return make_weights(config, quant=quant, **arrays)
    for name in matrix_shapes(config).keys() - {"kv_b_proj", "o_proj"}:
        arrays[name] = quantize(arrays[name], "int8", **_STATIC_INPUT)
    return make_weights(config, quant="int8", **arrays)


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_arrays(key: Array, config: Config, dtype: np.dtype, input_norm: bool) -> dict[str, Any]:
    """Tensors as `make_weights` takes them."""
    matrices, norms = matrix_shapes(config), norm_sizes(config)
    if input_norm:
        norms["input_layernorm"] = config.hidden_size

    def noise(index: int, shape: tuple[int, ...], deviation: float) -> Array:
        bound = deviation * 3**0.5
        return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound)

    arrays = {name: noise(i, s, s[1] ** -0.5) for i, (name, s) in enumerate(matrices.items())}
    for i, (name, size) in enumerate(norms.items(), len(matrices)):
        arrays[name] = 1 + noise(i, (size,), 0.1)
    return {name: array.astype(dtype) for name, array in arrays.items()}


def random_batch(
    sequences: Sequence[tuple[int, int]], page_size: int, seed: int
) -> tuple[np.ndarray, ...]:
    """`page_table`, with shuffled pages, `kv_lens` and `cu_q_lens`, for (new tokens, keys) pairs.

    The cache needs `page_table.size` pages.
    """
    q_lens, kv_lens = np.array(sequences).T
    pages = len(sequences) * -(-kv_lens.max() // page_size)
    page_table = np.random.default_rng(seed).permutation(pages).reshape(len(sequences), -1)
    cu_q_lens = np.append(0, q_lens.cumsum())
    return tuple(array.astype(np.int32) for array in (page_table, kv_lens, cu_q_lens))
