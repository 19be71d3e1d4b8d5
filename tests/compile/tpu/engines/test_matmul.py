"""Our TPU matmul beside tpu-inference's, both compiled for v6e and run through the model."""

import jax
import jax.numpy as jnp
import pytest

import mla_jax as mla
from mla_jax.tools.bench import bundles, tpu_compiler, tpu_model
from mla_jax.tools.bench.hardware import HARDWARE
from mla_jax.tools.workers import in_child
from tests.integration.engines.clients import tpu_inference
from tests.shapes import spec
from tests.support import BF16, F32


def modelled(who, tokens, fan_out, fan_in):
    x = spec((tokens, fan_in), BF16)
    projection = jax.eval_shape(lambda w: mla.quantize(w, "int8"), spec((fan_out, fan_in), BF16))
    program, peak_pass = (mla.quant_matmul, x, projection), 0
    if who == "theirs":
        tpu_inference("kernels.quantized_matmul.tuned_block_sizes").get_tpu_version = lambda: 6
        kernel = tpu_inference("kernels.quantized_matmul.kernel").quantized_matmul_kernel
        arguments = x, projection.weight, spec((fan_out,), F32)
        # It finds each token's peak ahead of its kernel, which reads x once more.
        program, peak_pass = (lambda *a: kernel(*a, x_q_dtype=jnp.int8), *arguments), x.size * 2
    listing = tpu_compiler.summarise("v6e", *program, dump=True).listing
    found = tpu_model.model(bundles.parse(listing), HARDWARE["v6e"], {})
    return found.bundles, found.hbm_bytes + peak_pass


@pytest.mark.parametrize("shape", [(128, 1536, 7168), (512, 24576, 1536)], ids=str)
def test_no_more_bundles_or_bytes_at_deepseeks_shapes(shape):
    ours, theirs = (in_child(modelled, who, *shape) for who in ("ours", "theirs"))
    assert ours[0] <= theirs[0]
    assert ours[1] <= theirs[1]
