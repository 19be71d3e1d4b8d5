"""The stages of attention, and their operands."""

import dataclasses
import math

from jax import Array

from mla_jax.cache.batch import Batch
from mla_jax.cache.cache import (
    Cache,
    cache_arrays,
    field_codecs,
    field_places,
    own_layer,
    scaled_row_of,
)
from mla_jax.ops.paged_attention import xla
from mla_jax.runtime.stages import Dispatcher, Stage
from pallas_kernels.common.layer_index import LayerIndex
from pallas_kernels.common.row_codecs import decode_factor
from pallas_kernels.paged_attention import entry
from pallas_kernels.paged_attention.gpu_tiling import GpuTiling
from pallas_kernels.paged_attention.operands import Attended, AttentionOperands, PagedKeys, Scales
from pallas_kernels.paged_attention.tpu_tiling import TpuTiling

PAGED_ATTENTION: Stage[AttentionOperands, Attended] = Stage(
    name="paged_attention",
    count_tokens=lambda operands: len(operands.q_nope),
    xla=xla.paged_attention,
    kernel=entry.paged_attention,
    tilings={"tpu": TpuTiling, "gpu": GpuTiling},
    copy_warning=xla.copy_warning,
)
# The same kernels take a selection in two ways, and a sliding window, each with tilings of its own.
MASKED_ATTENTION = dataclasses.replace(PAGED_ATTENTION, name="masked_attention")
GATHERED_ATTENTION = dataclasses.replace(PAGED_ATTENTION, name="gathered_attention")
WINDOW_ATTENTION = dataclasses.replace(PAGED_ATTENTION, name="window_attention")
WIDEN_Q: Stage[AttentionOperands, AttentionOperands] = Stage(
    name="widen_q",
    count_tokens=PAGED_ATTENTION.count_tokens,
    xla=lambda operands, target: operands.with_float_q(),
    left_to_xla={"tpu": "the kernel that a TPU compiler has accepted takes q in floats"},
)


def run_attention(
    dispatcher: Dispatcher, stage: Stage[AttentionOperands, Attended], operands: AttentionOperands
) -> Attended:
    """XLA finishes the result of a TPU's kernel."""
    if dispatcher.platform != "tpu" or operands.finish is None:
        return dispatcher.run(stage, operands)
    bare = dataclasses.replace(operands, finish=None, with_lse=True)
    return xla.finished(dispatcher.run(stage, bare), operands.finish, operands.with_lse)


def make_operands(
    q_nope: Array,
    q_rope: Array | None,
    cache: Cache,
    batch: Batch,
    sm_scale: Array | float,
    layer: LayerIndex | None,
    *,
    with_lse: bool,
) -> AttentionOperands:
    """The stage's, from arguments that have been checked."""
    if q_rope is None:
        q_rope = q_nope[..., :0]
    codecs = field_codecs(cache, layer)
    factors = [decode_factor(codec) for codec in codecs]
    latent_scale, rope_scale = factors[0], factors[-1]  # Without a rope key, its scale is unused.
    to_base_2 = sm_scale * math.log2(math.e)
    scales = Scales(latent=latent_scale * to_base_2, rope=rope_scale * to_base_2, out=latent_scale)
    keys = paged_keys(cache, batch.page_table, layer)
    has_one_scale = (codecs[0].scale is None) == (codecs[-1].scale is None)
    return AttentionOperands(
        q_nope, q_rope, keys, batch.mask, scales.pack(), has_one_scale, with_lse, plan=batch.plan
    )


def paged_keys(cache: Cache, page_table: Array, layer: LayerIndex | None) -> PagedKeys:
    return PagedKeys(
        arrays=cache_arrays(cache),
        page_table=page_table,
        layer=own_layer(cache, layer),
        fields=field_places(cache),
        scaled_row=scaled_row_of(cache),
    )
