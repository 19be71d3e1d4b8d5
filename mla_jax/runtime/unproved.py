"""The TPU kernels, and the variants of them, that no TPU compiler has accepted.

One that it rejects fails the caller's whole program, so these run only by name, or once `autotune`
has compiled and compared them. Delete a line of `UNPROVED` when `make test-tpu` has passed it.
"""

from collections.abc import Callable
from typing import Generic, NamedTuple, TypeVar

from mla_jax.runtime.types import BF16, F32, FP8, INT8
from pallas_kernels.common.device import Device
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.index_scores.operands import ScoreOperands
from pallas_kernels.mla_preprocess.operands import PreprocessOperands, UnabsorbedUp
from pallas_kernels.mla_prolog.operands import PrologOperands
from pallas_kernels.paged_attention.operands import AttentionOperands
from pallas_kernels.paged_attention.tpu_rows import has_pages_on_sublanes
from pallas_kernels.paged_attention.tpu_tiling import TpuTiling as AttentionTiling
from pallas_kernels.qkv.operands import QkvOperands
from pallas_kernels.quant_matmul.operands import MatmulOperands
from pallas_kernels.top_k.operands import TopKOperands
from pallas_kernels.write_cache.operands import WriteOperands

Operands = TypeVar("Operands")


class Variant(NamedTuple, Generic[Operands]):
    """The calls whose operands are of this `kind`, and for which `applies` holds."""

    kind: type[Operands]
    applies: Callable[[Operands, Tiling], bool] = lambda operands, tiling: True


def _has_8_bit_weights_alone(operands: QkvOperands, tiling: Tiling) -> bool:
    """With block scales, they are accepted."""
    return any(
        p.weight.dtype.itemsize == 1 and p.quantizer is None and p.block_scale is None
        for p in (*operands.down.projections, *operands.up.projections)
    )


def _has_other_qr(operands: PrologOperands, tiling: Tiling) -> bool:
    widens_codes = operands.q_up.quantizer is not None and not operands.returns_latent_codes
    return widens_codes or not operands.return_q_latent


def _has_other_dtype(operands: WriteOperands, tiling: Tiling) -> bool:
    return operands.rows.dtype not in (BF16, F32, FP8, INT8)


def _has_tiny_pages(operands: AttentionOperands, tiling: Tiling) -> bool:
    return any(map(has_pages_on_sublanes, operands.keys.arrays))


def _has_table_window(operands: AttentionOperands, tiling: Tiling) -> bool:
    return isinstance(tiling, AttentionTiling) and tiling.table_window is not None


UNPROVED: dict[str, Variant] = {
    "the indexer's scores": Variant(ScoreOperands),
    "top-k": Variant(TopKOperands),
    "gathered keys": Variant(AttentionOperands, lambda o, _: o.keys.is_gathered),
    "masked keys": Variant(AttentionOperands, lambda o, _: o.selected is not None),
    "a sliding window": Variant(AttentionOperands, lambda o, _: bool(o.mask.sliding_window)),
    "keys with no rope part": Variant(AttentionOperands, lambda o, _: len(o.keys.fields) == 1),
    "attention that is not causal": Variant(AttentionOperands, lambda o, _: not o.mask.causal),
    "reading scaled rows": Variant(AttentionOperands, lambda o, _: bool(o.keys.scaled_row)),
    "pages too small to be tiles": Variant(AttentionOperands, _has_tiny_pages),
    "a page table outside SMEM": Variant(AttentionOperands, _has_table_window),
    "writing scaled rows": Variant(WriteOperands, _has_other_dtype),
    "8-bit weights alone": Variant(QkvOperands, _has_8_bit_weights_alone),
    "no rope channels": Variant(PreprocessOperands, lambda o, _: o.rope_width == 0),
    "unabsorbed q": Variant(PreprocessOperands, lambda o, _: isinstance(o.up, UnabsorbedUp)),
    "the compressors' projection": Variant(PrologOperands, lambda o, _: bool(o.down.side)),
    "a prolog with qr in floats, or none": Variant(PrologOperands, _has_other_qr),
    "a grouped projection": Variant(MatmulOperands, lambda o, _: o.groups > 1),
}


def unproved_in(operands: object, tiling: Tiling, device: Device) -> tuple[str, ...]:
    """The names in `UNPROVED` that this launch would use."""
    if device.platform != "tpu":
        return ()
    return tuple(
        name
        for name, variant in UNPROVED.items()
        if isinstance(operands, variant.kind) and variant.applies(operands, tiling)
    )
