"""The prolog operator's two calls."""

from typing import Annotated

from jax import Array

from mla_jax.ascend.shapes import flat_table
from mla_jax.models.config import V4, Config
from mla_jax.models.make import make_weights
from mla_jax.models.weights import Weights
from mla_jax.ops.mla_prolog.op import mla_prolog
from mla_jax.quant.inputs import channel_scales, check_int8_sums
from mla_jax.quant.quantize import quantize
from mla_jax.runtime import checks
from mla_jax.runtime.types import FLOATS, INT8, Tensor
from pallas_kernels.common.operands import Projection


def prepare_prolog(
    wq_a: Annotated[Tensor, "hidden q_rank"],
    wq_b: Annotated[Tensor, "q_rank q_width"],
    wkv: Annotated[Tensor, "hidden head_dim"],
    gamma_cq: Annotated[Tensor, "q_rank"],
    gamma_ckv: Annotated[Tensor, "head_dim"],
    wq_b_scale: Annotated[Tensor, "q_width"] | None = None,
    *,
    eps: float = 1e-6,
    rope_head_dim: int = 64,
) -> Weights:
    """Transposes the operator's `[in, out]` weights once, for `mla_jax.mla_prolog`.

    Args:
      wq_a: floats `[hidden, q rank]`: the down projection to the q latent.
      wq_b: int8 or floats `[q rank, heads * head_dim]`: the up projection to the heads.
      wkv: floats `[hidden, head_dim]`: the projection to the kv row.
      gamma_cq: floats `[q rank]`: the weights of the q latent's norm.
      gamma_ckv: floats `[head_dim]`: those of the kv row's norm.
      wq_b_scale: floats `[heads * head_dim]`: the scales of an int8 `wq_b`, and otherwise None.
      eps: of every norm.
      rope_head_dim: how many of a head's last channels turn.

    Returns:
      `Weights` of one V4 layer, with only the prolog's tensors.

    Raises:
      ValueError: a shape, `eps` or `rope_head_dim` is wrong; `wq_b_scale` does not suit the dtype
        of `wq_b`; or the int8 sums might not fit int32.
      TypeError: an argument has the wrong type or dtype.
    """
    checks.array("wq_a", wq_a, FLOATS, hidden=None, q_rank=None)
    hidden, rank = wq_a.shape
    checks.array("wkv", wkv, FLOATS, hidden=hidden, head_dim=None)
    checks.array("wq_b", wq_b, (INT8, *FLOATS), q_rank=rank, heads_times_head_dim=None)
    width, q_width = wkv.shape[1], wq_b.shape[1]
    checks.array("gamma_cq", gamma_cq, FLOATS, q_rank=rank)
    checks.array("gamma_ckv", gamma_ckv, FLOATS, head_dim=width)
    if not width or q_width % width:
        raise ValueError(f"wq_b has {q_width} columns, expected whole heads of wkv's {width}")
    if (wq_b.dtype == INT8) != (wq_b_scale is not None):
        cure = "pass one scale for each column" if wq_b_scale is None else "pass None"
        raise ValueError(
            f"wq_b_scale is {checks.describe(wq_b_scale)}, with {wq_b.dtype} wq_b: {cure}"
        )
    q_up: Tensor | Projection = wq_b.T
    if wq_b_scale is not None:
        check_int8_sums("wq_b", rank, "rows")
        q_up = quantize(wq_b.T, "int8", scale=channel_scales("wq_b_scale", wq_b_scale, q_width))
    config = Config(
        model_type=V4,
        hidden_size=hidden,
        num_attention_heads=q_width // width,
        q_lora_rank=rank,
        head_dim=width,
        qk_rope_head_dim=rope_head_dim,
        latent_norm_eps=eps,
    )
    return make_weights(
        config, q_a_proj=wq_a.T, q_a_norm=gamma_cq, q_b_proj=q_up, kv_proj=wkv.T, kv_norm=gamma_ckv
    )


def mla_prolog_v4(
    x: Annotated[Tensor, "tokens hidden"],
    wq_a: Annotated[Tensor, "hidden q_rank"],
    wq_b: Annotated[Tensor, "q_rank q_width"],
    wkv: Annotated[Tensor, "hidden head_dim"],
    gamma_cq: Annotated[Tensor, "q_rank"],
    gamma_ckv: Annotated[Tensor, "head_dim"],
    cos: Annotated[Tensor, "tokens ... rope"],
    sin: Annotated[Tensor, "tokens ... rope"],
    wq_b_scale: Annotated[Tensor, "q_width"] | None,
    *,
    eps: float = 1e-6,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array | None, ...]:
    """The raw kernel's call.

    It transposes the weights each time; a serving loop calls `prepare_prolog` once instead.
    The arguments are those of `prepare_prolog` and `mla_jax.mla_prolog`.

    Args:
      x: floats `[T, hidden]`.
      cos: floats `[T, rope]` or `[T, 1, 1, rope]`, for channels that pair with their neighbours.
      sin: floats of the same shape.

    Returns:
      `q`, `[T, heads, head_dim]`, `kv`, `[T, head_dim]`, `qr`, `[T, q rank]`, and `qr_scale`. With
      an int8 `wq_b`, `qr` is int8 and `qr_scale` float32 `[T, 1]`. Otherwise that is None.

    Raises:
      ValueError: as in `prepare_prolog` and `mla_jax.mla_prolog`.
      TypeError: an argument has the wrong type or dtype.
    """
    cos, sin = flat_table("cos", cos), flat_table("sin", sin)
    weights = prepare_prolog(
        wq_a, wq_b, wkv, gamma_cq, gamma_ckv, wq_b_scale, eps=eps, rope_head_dim=cos.shape[1]
    )
    result = mla_prolog(x, weights, cos, sin, implementation=implementation, interpret=interpret)
    return result.q, result.kv, result.qr, result.qr_scale


def mla_prolog_quant(
    x: Annotated[Tensor, "tokens hidden"],
    wq_a: Annotated[Tensor, "hidden q_rank"],
    wq_b: Annotated[Tensor, "q_rank q_width"],
    wkv: Annotated[Tensor, "hidden head_dim"],
    cos: Annotated[Tensor, "tokens ... rope"],
    sin: Annotated[Tensor, "tokens ... rope"],
    gamma_cq: Annotated[Tensor, "q_rank"],
    gamma_ckv: Annotated[Tensor, "head_dim"],
    wq_b_scale: Annotated[Tensor, "q_width"] | None,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Array | None, ...]:
    """The graph call, with the tables ahead of the gammas.

    The arguments are those of `mla_prolog_v4`.

    Args:
      x: floats `[T, hidden]`.

    Returns:
      `(q, kv, qr, qr_scale)`, as `mla_prolog_v4`.

    Raises:
      ValueError: as in `prepare_prolog` and `mla_jax.mla_prolog`.
      TypeError: an argument has the wrong type or dtype.
    """
    return mla_prolog_v4(
        x,
        wq_a,
        wq_b,
        wkv,
        gamma_cq,
        gamma_ckv,
        cos,
        sin,
        wq_b_scale,
        implementation=implementation,
        interpret=interpret,
    )
