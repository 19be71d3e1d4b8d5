import functools
import itertools

import jax
import numpy as np
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from mla_jax.models.synthetic import random_arrays
from mla_jax.ops.qkv.reference import input_ties, normalise
from mla_jax.ops.quant_matmul.reference import take_input
from mla_jax.tools import check
from mla_jax.tools.cases import Backend, Case, Trial
from mla_jax.tools.catalog import all_checks
from mla_jax.tools.compare import draw_without_ties, worst_errors
from mla_jax.tuning.limits import CODES, EXACT
from pallas_kernels.common.tile_math import quantize_input, rms_norm
from tests.support import BF16, F32, SLOW, SMALL_V3, changed, normal, small_weights

ONES = np.ones((4, 2))
# The other cases are slow.
SAMPLE = {
    "copy_pages rows float8_e4m3fn",
    "indexer scores deepseek-v3.2, bfloat16 keys, decode",
    "mla_preprocess bf16, 16 heads, 3 tokens",
    "mla_prolog bf16, 16 heads, 3 tokens",
    "paged_attention bfloat16, 16 heads, not causal",
    "project_out fp8_block, unabsorbed",
    "quant_matmul bf16, 3 tokens",
    "top_k 2,048 of 9,000, 5 rows",
    "write_cache, read_cache rows bfloat16",
    "attention_layer int8, 16 heads",
}


@pytest.fixture
def in_this_process(monkeypatch):
    """Starting processes would take longer than the cases."""
    monkeypatch.setattr(check, "run_all", lambda tasks, *_, **__: (task() for task in tasks))


def giving(result, seed, backend):
    return Trial(lambda: [result], [ONES])


@pytest.mark.parametrize(
    "name",
    [pytest.param(case.name, marks=() if case.name in SAMPLE else SLOW) for case in all_checks()],
)
def test_a_case_passes(small_models, in_this_process, capsys, name):
    (case,) = (case for case in all_checks() if case.name == name)  # now with the small models
    assert check.run([case])
    report, summary = capsys.readouterr().out.split("\n\n")
    _, line = report.splitlines()
    assert line.startswith(f"ok   {name}") and summary.endswith("\n1 passed, 0 failed\n")


def test_the_sample_names_real_cases():
    assert SAMPLE.issubset(case.name for case in all_checks())


def test_only_picks_the_cases_that_have_any_of_its_texts(small_models, in_this_process, capsys):
    assert main(["check", "--only", "merge_", "reshape_and"]) == 0
    report, summary = capsys.readouterr().out.split("\n\n")
    lines = [line.split()[:2] for line in report.splitlines()[1:]]
    assert lines == [["ok", "merge_attention,"], *[["ok", "reshape_and_cache"]] * 2]
    assert summary.endswith("\n3 passed, 0 failed\n")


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
