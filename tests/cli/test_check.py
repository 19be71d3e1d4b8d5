import functools
import itertools
import os
import time

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from mla_jax.cli import check, check_cases, workers
from mla_jax.cli.check_cases import Backend, Case, Trial
from mla_jax.cli.compare import draw_without_ties
from mla_jax.reference.front import _norm, input_ties
from mla_jax.reference.linear import take_input
from mla_jax.synthetic import random_arrays, random_batch
from pallas_kernels.tile_math import quantize_input, rms_norm
from tests.shapes import V3, cache_shapes, spec
from tests.support import BF16, F32, HAS_GPU_KERNELS, SMALL_V3, changed, normal, small_weights

ONES = np.ones(4)


def giving(result, seed, backend):
    return Trial(lambda: [result], [ONES])


@pytest.mark.parametrize(
    "op", ["quant_matmul", "mla_", "_cache", "copy_", "paged_", "_out", "layer"]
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
    norm, projection = weights.front.input_norm, weights.front.kv_down

    def count_other_codes(x):
        got = quantize_input(rms_norm(x, norm), projection.quantizer, BF16).values
        want, _ = take_input(_norm(x.astype(F32), norm), projection, BF16)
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
@pytest.mark.parametrize("name", check_cases.ATTENTIONS)
def test_attention_is_split_as_its_name_says(name):
    heads, sequences = check_cases.ATTENTIONS[name]
    batch, cache = random_batch(sequences, 128, 0), cache_shapes(V3, "rows")
    q = [spec((batch[2][-1] + 1, heads, width), BF16) for width in cache.widths]
    op = functools.partial(mla.paged_attention, sm_scale=1, implementation="gpu", interpret=True)
    text = str(jax.make_jaxpr(op)(*q, cache, *batch))
    assert (f"mla_attention_h{min(heads, 64)}_s1\n" in text) == ("unsplit" in name)
