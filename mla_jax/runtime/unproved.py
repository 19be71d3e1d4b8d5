"""The TPU kernels, and the variants of them, that no TPU compiler has accepted.

One that it rejects fails the caller's whole program, so these run only by name, or once `autotune`
has compiled and compared them. Delete a line of `UNPROVED` when `make test-tpu` has passed it.

Blackwell's kernels are held back in the same way, since none has run.
"""

from collections.abc import Callable
from typing import TypeVar

from mla_jax.runtime.types import BF16, F32, FP8, INT8, SomeTiling
from pallas_kernels.common.device import Device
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
_Test = Callable[[object, SomeTiling], bool]


def _calls(
    kind: type[Operands], holds: Callable[[Operands, SomeTiling], bool] = lambda *_: True
) -> _Test:
    """The calls whose operands are of this `kind`, and for which `holds` is true."""
    return lambda operands, tiling: isinstance(operands, kind) and holds(operands, tiling)


def _has_8_bit_weights_alone(operands: object, tiling: SomeTiling) -> bool:
    """With block scales, they are accepted."""
    return isinstance(operands, QkvOperands) and any(
        p.weight.dtype.itemsize == 1 and p.quantizer is None and p.block_scale is None
        for p in (*operands.down.projections, *operands.up.projections)
    )


def _has_x_in_codes(operands: object, tiling: SomeTiling) -> bool:
    return isinstance(operands, QkvOperands | MatmulOperands) and operands.x_scale is not None


def _gives_latent_codes(operands: PreprocessOperands, tiling: SomeTiling) -> bool:
    wants_codes = operands.return_q_latent and operands.returns_latent_codes
    return wants_codes and operands.q_up.quantizer is not None


def _scales_channels(operands: PreprocessOperands, tiling: SomeTiling) -> bool:
    return any(codec.scale is not None and codec.scale.size > 1 for codec in operands.kv_codecs)


def _has_other_qr(operands: PrologOperands, tiling: SomeTiling) -> bool:
    widens_codes = operands.q_up.quantizer is not None and not operands.returns_latent_codes
    return widens_codes or not operands.return_q_latent


def _has_other_dtype(operands: WriteOperands, tiling: SomeTiling) -> bool:
    return operands.rows.dtype not in (BF16, F32, FP8, INT8)


def _has_tiny_pages(operands: AttentionOperands, tiling: SomeTiling) -> bool:
    return any(map(has_pages_on_sublanes, operands.keys.arrays))


def _has_table_window(operands: AttentionOperands, tiling: SomeTiling) -> bool:
    return isinstance(tiling, AttentionTiling) and tiling.table_window is not None


UNPROVED: dict[str, _Test] = {
    "the indexer's scores": _calls(ScoreOperands),
    "top-k": _calls(TopKOperands),
    "gathered keys": _calls(AttentionOperands, lambda o, _: o.keys.is_gathered),
    "masked keys": _calls(AttentionOperands, lambda o, _: o.selected is not None),
    "a sliding window": _calls(AttentionOperands, lambda o, _: bool(o.mask.sliding_window)),
    "keys with no rope part": _calls(AttentionOperands, lambda o, _: len(o.keys.fields) == 1),
    "attention that is not causal": _calls(AttentionOperands, lambda o, _: not o.mask.causal),
    "reading scaled rows": _calls(AttentionOperands, lambda o, _: bool(o.keys.scaled_row)),
    "pages too small to be tiles": _calls(AttentionOperands, _has_tiny_pages),
    "a page table outside SMEM": _calls(AttentionOperands, _has_table_window),
    "writing scaled rows": _calls(WriteOperands, _has_other_dtype),
    "8-bit weights alone": _has_8_bit_weights_alone,
    "x in codes": _has_x_in_codes,
    "a preprocess with its q latent in codes": _calls(PreprocessOperands, _gives_latent_codes),
    "unrounded down projections": _calls(PreprocessOperands, lambda o, _: o.down.keeps_float32),
    "a cache scale for each channel": _calls(PreprocessOperands, _scales_channels),
    "no rope channels": _calls(PreprocessOperands, lambda o, _: o.rope_width == 0),
    "unabsorbed q": _calls(PreprocessOperands, lambda o, _: isinstance(o.up, UnabsorbedUp)),
    "the compressors' projection": _calls(PrologOperands, lambda o, _: bool(o.down.sides)),
    "a prolog with qr in floats, or none": _calls(PrologOperands, _has_other_qr),
    "a grouped projection": _calls(MatmulOperands, lambda o, _: o.groups > 1),
}


def unproved_in(operands: object, tiling: SomeTiling, device: Device) -> tuple[str, ...]:
    """The names in `UNPROVED` that this launch would use."""
    if device.platform != "tpu":
        return ("Blackwell",) if device.is_blackwell else ()
    return tuple(name for name, is_used in UNPROVED.items() if is_used(operands, tiling))
