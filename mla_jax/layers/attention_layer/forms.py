"""Which sequences are attended to in which form.

Absorbed, a head multiplies each key at the latent's width, twice. Expanded, it does so at its own,
but must first make K and V for the whole context. That pays from about 170 new tokens in V3.
"""

import jax.numpy as jnp
from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import Cache
from mla_jax.layers.attention_layer.absorbed import attend_absorbed, attention_operands
from mla_jax.layers.attention_layer.expanded import Sizes, attend_expanded, operand_shapes
from mla_jax.models.config import Config, row_widths
from mla_jax.models.mla import MlaWeights
from mla_jax.ops.expanded_attention.stage import EXPANDED_ATTENTION
from mla_jax.ops.paged_attention.stage import PAGED_ATTENTION, make_operands, run_attention
from mla_jax.runtime import checks
from mla_jax.runtime.stages import Dispatcher
from mla_jax.runtime.types import F32
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import round_up
from pallas_kernels.common.types import placeholder
from pallas_kernels.expanded_attention.operands import KEY_ALIGN

FORMS = None, "absorbed", "expanded"
# A shorter chunk would leave much of its tile of rows, and of its block of keys, empty.
_SHORTEST_CHUNK = 128
# In a smaller call, the loops that part the two forms cost more than expanding saves.
_FEWEST_TOKENS = 512
_MOST_KEYS = 2**30  # Places on the line of all contexts are int32.


def check_form(form: str | None, config: Config) -> None:
    checks.one_of("form", form, FORMS)
    if form == "expanded" and config.learnable_sink:
        raise ValueError('form is "expanded", but only the absorbed form has sinks: pass form=None')


def expanded_sizes(
    dispatcher: Dispatcher,
    form: str | None,
    x: Array,
    weights: MlaWeights,
    cache: Cache,
    batch: Batch,
    layer: LayerIndex | None,
) -> Sizes | None:
    """None if the whole call is to be absorbed. This goes by shapes: lengths may be traced."""
    tokens, (sequences, pages) = len(x), batch.page_table.shape
    # With two tokens a sequence or fewer, a call is taken for a decode.
    may_hold_chunks = tokens >= _FEWEST_TOKENS and tokens > 2 * sequences
    if weights.sinks is not None:
        return None
    if form == "absorbed" or tokens == 0 or (form is None and not may_hold_chunks):
        return None
    chunks = min(sequences, tokens if form == "expanded" else tokens // _SHORTEST_CHUNK)
    capacity = pages * cache.page_size
    if chunks * round_up(capacity, KEY_ALIGN) > _MOST_KEYS:
        if form is None:
            return None
        raise ValueError(
            f'form is "expanded", but page_table can hold {chunks:,} contexts of {capacity:,} '
            f"keys, expected at most {_MOST_KEYS:,} in all: pass form=None, or a smaller table"
        )
    sizes = Sizes.of(tokens, chunks, capacity, dispatcher.target)
    if form is not None:
        return sizes
    if dispatcher.has_kernel(EXPANDED_ATTENTION, operand_shapes(sizes, weights, x.dtype)):
        return sizes
    # A kernel for the absorbed form is not given up for XLA. If a named one cannot run either, the
    # error should give its reason.
    if dispatcher.request.implementation in ("tpu", "gpu"):
        return None
    q_nope, q_rope = (placeholder((tokens, weights.num_heads, n), x.dtype) for n in cache.widths)
    absorbed = make_operands(q_nope, q_rope, cache, batch, 1.0, layer, with_lse=False)
    if dispatcher.holds_back(PAGED_ATTENTION, absorbed):
        return sizes
    return None if dispatcher.has_kernel(PAGED_ATTENTION, absorbed) else sizes


def attend(
    dispatcher: Dispatcher,
    form: str | None,
    sizes: Sizes | None,
    q: tuple[Array, Array],
    weights: MlaWeights,
    cache: Cache,
    batch: Batch,
    layer: LayerIndex | None,
) -> Array:
    """Without `sizes`, from absorbed q to latents. With them, from q as projected to values."""
    if sizes is None:
        operands = attention_operands(q, weights, cache, batch, layer)
        return run_attention(dispatcher, PAGED_ATTENTION, operands).out
    if form == "expanded":
        return attend_expanded(dispatcher, q, weights, cache, batch, sizes, layer)
    is_chunk = is_cheaper_expanded(weights.config, batch.mask)
    out = attend_expanded(dispatcher, q, weights, cache, batch.only(is_chunk), sizes, layer)
    return attend_absorbed(dispatcher, q, weights, cache, batch.only(~is_chunk), layer, out)


def is_cheaper_expanded(config: Config, mask: RaggedMask) -> Array:
    """For each sequence, by the multiplications of one head."""
    (latent, _), q_lens = row_widths(config), jnp.diff(mask.cu_q_lens)
    assert config.qk_nope_head_dim is not None and config.v_head_dim is not None
    own = config.qk_nope_head_dim + config.v_head_dim
    new, keys = q_lens.astype(F32), mask.kv_lens.astype(F32)
    pairs = new * (keys - (new - 1) / 2)
    absorbed = pairs * 2 * latent + new * latent * own
    expanded = pairs * own + keys * latent * own
    return (q_lens >= _SHORTEST_CHUNK) & (expanded < absorbed)
