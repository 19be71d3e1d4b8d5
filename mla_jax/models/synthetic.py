"""Random weights and batches, for trying the ops without a checkpoint."""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import DTypeLike

from mla_jax.models import indexer
from mla_jax.models.config import Config, check_config, input_width
from mla_jax.models.families import family_of
from mla_jax.models.make import make_weights
from mla_jax.models.weights import Weights
from mla_jax.quant.quantize import quantize
from mla_jax.quant.schemes import check_quant
from mla_jax.runtime import checks
from mla_jax.runtime.types import FLOATS

# This covers activations of unit variance to about 4.5 standard deviations.
_INPUT_SCALE, _INPUT_OFFSET = 0.035, 3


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

    Returns:
      The `Weights` of one whole layer.

    Raises:
      ValueError: `quant` is unknown.
      TypeError: `key` or `config` has the wrong type, or `dtype` is no float that the ops take.
    """
    checks.random_key("key", key)
    check_config(config)
    check_quant(quant, "int8_static")
    arrays = random_arrays(key, config, checks.dtype("dtype", dtype, FLOATS), input_norm)
    if quant != "int8_static":
        return make_weights(config, quant=quant, **arrays)
    # `kv_b_proj` stays floats, and `o_proj` keeps float inputs.
    static = family_of(config).matrix_shapes(config).keys() - {"kv_b_proj", "o_proj"}
    projections = {
        name: quantize(arrays[name], "int8", input_scale=_INPUT_SCALE, input_offset=_INPUT_OFFSET)
        for name in static
    }
    return make_weights(config, quant="int8", **(arrays | projections))


@functools.partial(jax.jit, static_argnums=(1, 2, 3))
def random_arrays(
    key: Array, config: Config, dtype: np.dtype, input_norm: bool
) -> dict[str, Array]:
    """Tensors as `make_weights` takes them."""
    family = family_of(config)
    matrices, norms = family.matrix_shapes(config), family.norm_sizes(config)
    if input_norm:
        norms["input_layernorm"] = input_width(config)

    def noise(index: int, shape: tuple[int, ...], deviation: float) -> Array:
        bound = deviation * 3**0.5
        return jax.random.uniform(jax.random.fold_in(key, index), shape, jnp.float32, -bound, bound)

    arrays = {name: noise(i, s, s[1] ** -0.5) for i, (name, s) in enumerate(matrices.items())}
    for i, (name, size) in enumerate(norms.items(), len(matrices)):
        arrays[name] = 1 + noise(i, (size,), 0.1)
    further = family.further_shapes(config)
    for name, shape in further.matrices.items():
        arrays[name] = noise(len(arrays), shape, shape[1] ** -0.5)
    for name, size in further.norms.items():
        arrays[name] = 1 + noise(len(arrays), (size,), 0.1)
        if name == indexer.KEY_NORM:
            arrays[f"{name}_bias"] = noise(len(arrays), (size,), 0.1)
    for name, table_shape in {**family.table_shapes(config), **further.tables}.items():
        arrays[name] = noise(len(arrays), table_shape, 1)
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
