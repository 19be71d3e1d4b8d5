import functools
import itertools
import os
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from mla_jax.models.synthetic import random_arrays, random_batch
from mla_jax.ops.paged_attention.cases import BATCHES
from mla_jax.ops.qkv.reference import input_ties, normalise
from mla_jax.ops.quant_matmul.reference import take_input
from mla_jax.tools import check, workers
from mla_jax.tools.cases import Backend, Case, Trial
from mla_jax.tools.compare import draw_without_ties
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import quantize_input, rms_norm
from tests.kernels.plans import segments_of_parts
from tests.shapes import V3, cache_shapes, spec
from tests.support import BF16, F32, HAS_GPU_KERNELS, SMALL_V3, changed, normal, small_weights

ONES = np.ones(4)


def giving(result, seed, backend):
    return Trial(lambda: [result], [ONES])


@pytest.mark.parametrize(
    "op",
    [
        "quant_matmul",
        "mla_",
        "_cache",
        "copy_",
        "paged_",
        "_kv",
        "merge_",
        "_out",
        "layer",
        "indexer",
        "top_k",
    ],
)
@pytest.mark.long
def test_the_cases_pass(small_models, monkeypatch, capsys, op):
    # Starting processes would take longer than the cases.
    monkeypatch.setattr(check, "run_all", lambda tasks, *_, **__: (task() for task in tasks))
    assert main(["check", "--only", op]) == 0
    _, *lines, _, summary = capsys.readouterr().out.splitlines()
    assert lines and all(line.startswith("ok") and op in line for line in lines)
    assert summary == f"{len(lines)} passed, 0 failed"


@pytest.mark.parametrize("quant", ["int8", "fp8"])
def test_no_input_code_is_left_to_the_last_bit(quant):
    weights = small_weights(changed(SMALL_V3, hidden_size=7168), quant, input_norm=True)
    norm, projection = weights.down.input_norm, weights.down.kv_down

    def count_other_codes(x):
        got = quantize_input(rms_norm(x, norm), projection.quantizer, BF16).values
        want, _ = take_input(normalise(x.astype(F32), norm), projection, BF16)
        return np.count_nonzero(np.asarray(got) != want)

    assert count_other_codes(normal(200, 7168)) > 0
    assert count_other_codes(draw_without_ties(weights, 200, seed=0)) == 0


def test_ties_in_every_token_do_not_hang_the_draw():
    arrays = random_arrays(jax.random.key(0), SMALL_V3, BF16, False)
    kv_down = mla.quantize(arrays["kv_a_proj_with_mqa"], "int8", input_scale=2**-5)
    weights = mla.make_weights(SMALL_V3, **arrays | {"kv_a_proj_with_mqa": kv_down})
    assert input_ties(draw_without_ties(weights, 4, seed=0), weights).any(axis=1).all()


def test_a_mismatch_fails(capsys):
    results = {"off": ONES * 1.03, "infinite": ONES * np.inf, "short": ONES[1:], "right": ONES}
    cases = [Case(name, 1e-2, functools.partial(giving, a)) for name, a in results.items()]
    cases.append(Case("bytes", 0, functools.partial(giving, ONES + 1e-12)))
    assert not check.run(cases)
    printed = capsys.readouterr().out
    assert [line.split()[0] for line in printed.splitlines()[1:6]] == [*["FAIL"] * 3, "ok", "FAIL"]
    assert printed.endswith("1 passed, 4 failed\n")


@pytest.mark.long
def test_an_error_an_abort_or_a_hang_costs_one_task():
    worker = workers.Worker()
    assert "ValueError" in worker.run(functools.partial(int, "x"), 60).reason
    assert "ended with code 7" in worker.run(functools.partial(os._exit, 7), 60).reason
    first = worker.run(os.getpid, 60)
    assert worker.run(functools.partial(time.sleep, 600), 0.1).reason == "no result within 0.1 s"
    assert worker.run(os.getpid, 60) not in (first, os.getpid())
    worker.stop()


def test_inputs_take_turns_so_that_a_stale_buffer_shows():
    scratch, runs = [None], itertools.count()

    def make_trial(seed, backend):
        def run():
            if next(runs) != 5:  # This once, the write comes too late.
                scratch[0] = ONES * (seed + 1)
            return list(scratch)

        return Trial(run, [ONES * (seed + 1)])

    result = check.measure(Case("racy", 1e-2, make_trial), Backend("xla", False), repeats=8)
    assert result.reason.startswith("repeat 4 differs")


@pytest.mark.gpu_kernels
@pytest.mark.skipif(not HAS_GPU_KERNELS, reason="needs JAX 0.11.2")
@pytest.mark.parametrize("name", BATCHES)
def test_attention_is_split_as_its_name_says(name):
    heads, sequences = BATCHES[name]
    batch, cache = random_batch(sequences, 128, 0), cache_shapes(V3, "rows")
    tokens = batch[2][-1] + 1
    q = [spec((tokens, heads, width), BF16) for width in cache.widths]
    options = dict(sm_scale=1, implementation="gpu", interpret=True)
    (stage,) = mla.explain(mla.paged_attention, *q, cache, *batch, **options).stages
    parts = segments_of_parts(RaggedMask(*map(jnp.array, batch[1:])), tokens, stage.tiling)
    assert all(segment.is_whole for part in parts for segment in part) == ("unsplit" in name)
    assert (max(map(len, parts)) > 2) >= ("many" in name)
