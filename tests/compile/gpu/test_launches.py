"""What one more decode layer launches on an H100, once its batch is prepared. Nothing runs."""

import functools

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.checkpoint.config_json import layer_config, with_defaults
from mla_jax.checkpoint.layers_json import mla_layers
from mla_jax.checkpoint.model_types import MODEL_TYPES
from mla_jax.models.config import input_width
from mla_jax.tools.cases import flash
from pallas_kernels.common.records import nbytes
from tests.compile.gpu.programs import compile_, names
from tests.shapes import batch_shapes, spec, stacked_shapes, weight_shapes
from tests.support import BF16, SLOW, changed, sampled, targeting
from tests.v4 import layer_shapes

ROWS, SEQUENCES = "fp8_ds_mla", 64
V32 = mla.preset("deepseek-v3.2")
EVERY_V4_KIND = {"mla_page_ends", "mla_finish", "mla_attention_window", "mla_merge_parts"}


def layer(x, weights, cache, batch, index):
    """As the body of a scan has it."""
    result = mla.attention_layer(x, weights, cache, batch=batch, layer=index)
    return result.out, result.cache


def compile_layer(x, weights, cache, *tables, **others):
    with targeting("NVIDIA H100", "gpu"):
        batch = jax.eval_shape(mla.prepare_batch, x, weights, cache, *tables, **others)
    program = compile_(layer, x, weights, cache, batch, spec((), jnp.int32), donate=(2,))
    assert program.aliased_bytes >= nbytes(cache) and program.temporary_bytes < 60e6
    return program


@pytest.mark.parametrize(
    ("config", "dtype", "most"),
    [
        pytest.param(mla.preset("deepseek-v3"), BF16, 8, id="v3"),
        pytest.param(V32, ROWS, 14, id="v3.2", marks=SLOW),
        pytest.param(changed(V32, indexer_type="shared"), ROWS, 9, id="shared", marks=SLOW),
    ],
)
def test_the_v3_family(config, dtype, most):
    x, weights = spec((SEQUENCES, 7168), BF16), weight_shapes(config, "fp8_block")
    cache = jax.eval_shape(
        lambda: mla.init_cache(config, 4096, 128, dtype, layout="rows", num_layers=2)
    )
    indices = spec((SEQUENCES, 2048), jnp.int32) if config.indexer_type == "shared" else None
    tables = batch_shapes(SEQUENCES, 1024)
    program = compile_layer(x, stacked_shapes(weights, 2), cache, *tables, indices=indices)
    assert program.launches <= most


@pytest.mark.parametrize(
    ("ratio", "dtype", "most"),
    [
        (4, ROWS, 18),
        pytest.param(4, BF16, 18, marks=SLOW),
        *(pytest.param(0, dtype, 9, marks=SLOW) for dtype in (BF16, ROWS)),
        *(pytest.param(128, dtype, 13, marks=SLOW) for dtype in (BF16, ROWS)),
    ],
    ids=str,
)
def test_v4(ratio, dtype, most):
    sizes = dict(tokens=SEQUENCES, sequences=SEQUENCES, layers=2)
    x, weights, cache, window_table, *tables = layer_shapes(
        flash(ratio), "fp8_block", dtype, "rows", **sizes
    )
    program = compile_layer(x, weights, cache, *tables, window_table=window_table)
    assert names(program) >= EVERY_V4_KIND and program.launches <= most


def published(model_type, **fields):
    """Its first MLA layer, at the type's default sizes."""
    fields = with_defaults({"model_type": model_type, "rope_theta": 1e6, **fields})
    return layer_config(fields, mla_layers(fields, MODEL_TYPES[model_type])[0])


@functools.cache
def count_launches(config, quant, input_norm):
    x = spec((SEQUENCES, input_width(config)), BF16)
    weights = stacked_shapes(weight_shapes(config, quant, input_norm=input_norm), 2)
    cache = jax.eval_shape(lambda: mla.init_cache(config, 4096, layout="rows", num_layers=2))
    program = compile_layer(x, weights, cache, *batch_shapes(SEQUENCES, 256))
    assert {"mla_down", "mla_finish"} <= names(program)  # Preprocess is on its kernels.
    return program.launches


OTHERS = {
    "A.X-K2": published("axk2"),
    "Kimi-K3": mla.preset("kimi-k3"),
    "GLM-5.3-Flash": published("glm5_next_text", index_kpool=4),
    "Kimi-Linear": published("kimi_linear"),
    "Ling": published("bailing_hybrid"),
    "LongCat": published("longcat_flash"),
    "Mistral 4": published("mistral4"),
    "Hy4": published("hy_v4_vl_text"),
    "TransMLA": published("deepseek_v3", qk_latent_layernorm=False),
    "EAGLE-3": published("kimi_k2", architectures=["Eagle3DeepseekV2ForCausalLM"]),
}


# V3's and V3.2's launches, by `quant` and whether the layer has its input norm.
RELATIVES = {
    ("fp8_block", True): (9, 15),
    (None, False): (8, 14),
    ("int8", True): (9, 23 if jax.__version_info__ < (0, 12) else 21),
}


@sampled(1, model=OTHERS, weights=RELATIVES)
def test_another_model_adds_at_most_two_launches(model, weights):
    """Its relative is compiled too, since XLA's own launches vary with the release of JAX."""
    relative = mla.preset("deepseek-v3") if OTHERS[model].index_topk is None else V32
    assert count_launches(OTHERS[model], *weights) <= count_launches(relative, *weights) + 2


@sampled(0, is_sparse=[False, True], weights=RELATIVES)
def test_those_are_their_relatives_launches(is_sparse, weights):
    config = V32 if is_sparse else mla.preset("deepseek-v3")
    assert count_launches(config, *weights) == RELATIVES[weights][is_sparse]
