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
from mla_jax.runtime.unproved import UNPROVED
from mla_jax.tools import check, workers
from mla_jax.tools.cases import SCALED_ROWS, Backend, Case, Trial
from mla_jax.tools.catalog import all_checks
from mla_jax.tools.compare import draw_without_ties, worst_errors
from mla_jax.tuning.limits import CODES, EXACT
from pallas_kernels.common.masks import RaggedMask
from pallas_kernels.common.tile_math import quantize_input, rms_norm
from tests.shapes import V3, cache_shapes, spec
from tests.support import BF16, F32, HAS_GPU_KERNELS, SMALL_V3, changed, normal, small_weights
from tests.unit.plans import segments_of_parts

ONES = np.ones((4, 2))


@pytest.fixture
def in_this_process(monkeypatch):
    """Starting processes would take longer than the cases."""
    monkeypatch.setattr(check, "run_all", lambda tasks, *_, **__: (task() for task in tasks))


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
def test_the_cases_pass(small_models, in_this_process, capsys, op):
    assert main(["check", "--only", op]) == 0
    report, summary = capsys.readouterr().out.split("\n\n")
    _, *lines = report.splitlines()
    assert lines and all(line.startswith("ok") and op in line for line in lines)
    assert summary.endswith(f"\n{len(lines)} passed, 0 failed\n")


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
    cases = [Case(name, CODES, functools.partial(giving, a)) for name, a in results.items()]
    cases.append(Case("bytes", EXACT, functools.partial(giving, ONES + 1e-12)))
    assert not check.run(cases)
    printed = capsys.readouterr().out
    assert [line.split()[0] for line in printed.splitlines()[1:6]] == [*["FAIL"] * 3, "ok", "FAIL"]
    assert printed.endswith("1 passed, 4 failed\n")


def test_one_token_that_is_half_wrong_among_thousands_fails(capsys, in_this_process):
    want = normal(4200, 16, 64, dtype=F32)
    got = np.concatenate([want[:1] / 2, want[1:]])
    assert not check.run([Case("long", CODES, lambda *_: Trial(lambda: [got], [want]))])
    assert "error 7.7e-03, limit 1e-02; worst token 5.0e-01, limit 2e-02" in capsys.readouterr().out


def test_a_cache_s_empty_rows_neither_dilute_an_error_nor_hide_a_write():
    want = np.pad(ONES, [(0, 9996), (0, 0)])
    assert worst_errors([(want * 1.015, want)]) == pytest.approx((0.015, 0.015))
    assert not CODES.allows(worst_errors([(np.roll(want, 1, axis=0) * 1e-9 + want, want)]))


def test_on_a_tpu_a_rejection_costs_one_case_and_is_in_the_summary(on_a_tpu, monkeypatch, capsys):
    def reject(*_):
        raise RuntimeError("Mosaic failed to compile TPU kernel:\nno such layout\n" + "%0 " * 9000)

    def run_all(tasks, *_, **__):
        for task in tasks:
            try:
                yield task()
            except RuntimeError as error:
                yield workers.Failure(f"RuntimeError: {error}")

    monkeypatch.setattr(check, "run_all", run_all)
    monkeypatch.setattr("pallas_kernels.top_k.tpu.top_k", reject)
    monkeypatch.setattr("pallas_kernels.quant_matmul.tpu.quant_matmul", reject)
    cases = ["top_k 2,048 of 9,000", "quant_matmul bf16, 3 ", f"packed {SCALED_ROWS}, V4"]
    assert main(["check", "--only", *cases]) == 1
    report, summary = capsys.readouterr().out.split("\n\n")
    by_default, by_name = (part.splitlines()[1:] for part in report.split("Now by name"))
    assert [line.split()[0] for line in by_default] == ["ok", "FAIL", *["ok"] * 4]
    assert [line.split()[0] for line in by_name] == ["FAIL", "FAIL", "ok"]
    assert [line for line in summary.splitlines() if line.startswith("Failed")] == [
        "Failed: quant_matmul bf16, 3 tokens, on default",
        "Failed: quant_matmul bf16, 3 tokens, on tpu",
        "Failed: top_k 2,048 of 9,000, 5 rows, on tpu (an unproved kernel: the default passed)",
    ]
    for text in "Device: ", f"jax {jax.__version__}", "no such layout":
        assert text in summary
    assert len(summary) < 6000 and summary.endswith("6 passed, 3 failed\n")


class Planned(Exception):
    pass


@pytest.mark.long
def test_the_cases_have_every_unproved_kernel(on_a_tpu, monkeypatch):
    """Each is only planned, and ends at its first op."""
    texts = "weights alone", "one token", "long rows", "16 heads, no rope", "int8 weights"
    texts += "unabsorbed, 16 heads, 3", "V3.2, fp8_ds_mla"
    held_back = set()

    def bind(backend, op):
        def plan(*arguments, **options):
            stages = mla.explain(op, *arguments, **options).stages
            held_back.update(name for stage in stages for name in stage.unproved)
            raise Planned

        return plan

    monkeypatch.setattr(Backend, "bind", bind)
    for case in all_checks():
        if any(text in case.name for text in (*texts, "V4, 5 tokens")):
            with pytest.raises(Planned):
                case.make_trial(0, Backend(None, False)).run()
    assert held_back == set(UNPROVED)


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

    result = check.measure(Case("racy", CODES, make_trial), Backend("xla", False), repeats=8)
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
