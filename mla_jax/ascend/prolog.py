"""The prolog operator's two calls."""

from typing import Any

from mla_jax import checks
from mla_jax.backends import Backend
from mla_jax.checks import FLOATS, INT8
from mla_jax.config import V4, Config
from mla_jax.dispatch import Op
from mla_jax.ops.prolog import run_prolog
from mla_jax.quantization import channel_scales, quantize
from mla_jax.weights import Weights, make_weights


def prepare_prolog(
    wq_a: Any,
    wq_b: Any,
    wkv: Any,
    gamma_cq: Any,
    gamma_ckv: Any,
    wq_b_scale: Any = None,
    *,
    eps: float = 1e-6,
    rope_head_dim: int = 64,
) -> Weights:
    """Transposes the operator's `[in, out]` weights once, for `mla_jax.mla_prolog`."""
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
    q_up = wq_b.T
    if wq_b_scale is not None:
        q_up = quantize(q_up, "int8", scale=channel_scales("wq_b_scale", wq_b_scale, q_width))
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
    x: Any,
    wq_a: Any,
    wq_b: Any,
    wkv: Any,
    gamma_cq: Any,
    gamma_ckv: Any,
    cos: Any,
    sin: Any,
    wq_b_scale: Any,
    *,
    eps: float = 1e-6,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Any, ...]:
    """The raw kernel's call. Returns `(q, kv, qr, qr_scale)`.

    It transposes the weights each time; a serving loop calls `prepare_prolog` once instead.
    """
    checks.array("cos", cos, tokens=None, rope=None)
    weights = prepare_prolog(
        wq_a, wq_b, wkv, gamma_cq, gamma_ckv, wq_b_scale, eps=eps, rope_head_dim=cos.shape[1]
    )
    return _OP(implementation, interpret, x=x, weights=weights, cos=cos, sin=sin)


def mla_prolog_quant(
    x: Any,
    wq_a: Any,
    wq_b: Any,
    wkv: Any,
    cos: Any,
    sin: Any,
    gamma_cq: Any,
    gamma_ckv: Any,
    wq_b_scale: Any,
    *,
    implementation: str | None = None,
    interpret: bool = False,
) -> tuple[Any, ...]:
    """The graph call: `mla_prolog_v4` with the tables ahead of the gammas."""
    return mla_prolog_v4(**locals())


def _ascend_prolog(backend: Backend, **arguments: Any) -> tuple[Any, ...]:
    result = run_prolog(backend, **arguments)
    return result.q, result.kv, result.qr, result.qr_scale


_OP = Op(_ascend_prolog)
