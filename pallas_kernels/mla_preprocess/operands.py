"""What preprocess takes."""

import chex
import jax.numpy as jnp
import numpy as np

from pallas_kernels.common.layer_index import layer_axis
from pallas_kernels.common.operands import Projection
from pallas_kernels.common.records import record, static
from pallas_kernels.common.types import Leaf
from pallas_kernels.mla_preprocess.q_codes import QCodes, scales_each_head
from pallas_kernels.qkv.operands import QkvOperands, QPart, UpWeights


@record
class HeadProjections(UpWeights[Leaf]):
    q_nope_up: Projection[Leaf]  # [heads * nope, q rank]
    q_rope_up: Projection[Leaf] | None  # [heads * rope, q rank]; None without rope channels

    @property
    def projections(self) -> list[Projection[Leaf]]:
        return [self.q_nope_up] if self.q_rope_up is None else [self.q_nope_up, self.q_rope_up]


@record
class PreprocessUp(HeadProjections[Leaf]):
    absorb: Leaf  # [heads, nope, latent]: the K half of `kv_b_proj`
    q_code_scale: Leaf | None = None  # [1, heads * latent]. With it, q_nope leaves as int8.

    @property
    def matrices(self) -> list[Leaf]:
        return [*super().matrices, self.absorb]

    @property
    def latent_width(self) -> int:
        return self.absorb.shape[-1]


@record
class UnabsorbedUp(HeadProjections[Leaf]):
    """With these, `q_nope` is the up projection's result. No backend sees absorption's weights."""

    latent_width: int = static()


@record
class PreprocessOperands(QkvOperands[Leaf]):
    """q is `(q_nope, q_rope)`, and a kv row is `(latent, k_rope)`.

    A model without rope channels has only the first of each.
    """

    up: PreprocessUp[Leaf] | UnabsorbedUp[Leaf]
    q_codes: QCodes[Leaf] | None = None  # With this, `q_parts` tell what is then quantised.

    @property
    def scales_each_head(self) -> bool:
        return scales_each_head(self.q_codes)

    @property
    def nope_width(self) -> int:
        return self.head_width

    @property
    def latent_width(self) -> int:
        return self.up.latent_width

    @property
    def rope_width(self) -> int:
        """The rope channels are there even when RoPE is turned off."""
        return self.down.kv_down.fan_out - self.latent_width

    @property
    def q_parts(self) -> tuple[QPart, ...]:
        nope, rope = QPart(self.nope_width, self.dtype), QPart(self.rope_width, self.dtype)
        if isinstance(self.up, PreprocessUp):
            dtype = self.dtype if self.up.q_code_scale is None else jnp.dtype(jnp.int8)
            nope = QPart(self.latent_width, dtype)
        return (nope, rope) if self.rope_width else (nope,)

    @property
    def kv_widths(self) -> tuple[int, ...]:
        return (self.latent_width, self.rope_width) if self.rope_width else (self.latent_width,)

    @property
    def down_dtype(self) -> np.dtype:
        return jnp.dtype(jnp.float32) if self.down.keeps_float32 else self.dtype

    def check(self) -> None:
        super().check()
        layers, heads = layer_axis(self.weight_layer), self.num_heads
        if isinstance(self.up, PreprocessUp):
            chex.assert_shape(self.up.absorb, (*layers, heads, self.nope_width, None))
            chex.assert_type(self.up.absorb, float)
            assert self.q_codes is None or self.up.q_code_scale is None
        rope_rows = 0 if self.up.q_rope_up is None else self.up.q_rope_up.fan_out
        chex.assert_equal(rope_rows, heads * self.rope_width)
