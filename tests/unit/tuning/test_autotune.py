"""`autotune`, through the interpreters."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from mla_jax.tuning import calls
from pallas_kernels.common.tiling import Tiling
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling
from pallas_kernels.write_cache import tpu as write_kernel
from tests.batches import filled
from tests.ops.mesh.cases import parallel
from tests.support import (
    BF16,
    F32,
    HAS_GPU_KERNELS,
    INTERPRETED,
    SMALL_V3,
    SMALL_V32,
    assert_same_bytes,
    changed,
    inputs,
    normal,
    on_host,
    small_weights,
    targeting,
    used_cache,
)
from tests.unit.tuning.small_matmul import DEFAULT, OTHER, XLA, choice, forget, matmul, tune
from tests.v4 import state_before, v4_config

ONE_HEAD = changed(SMALL_V3, num_attention_heads=1)


def test_it_runs_on_the_real_clock():
    (contest,) = tune(**INTERPRETED).contests
    assert set(contest.times) == {XLA, DEFAULT, OTHER} and not contest.dropped
    assert choice(**INTERPRETED) == (contest.winner.tiling, True)


def test_a_winner_holds_for_its_own_shapes_and_device(times, stand_in):
    times[OTHER] = 0.5
    assert choice(**INTERPRETED) == (DEFAULT, False)
    table = str(tune(**INTERPRETED)).splitlines()
    assert [line.split() for line in table[1:]] == [
        ["quant_matmul", "(tpu", "interpreter)"],
        f"won 500,000.0 ± 0.0 µs {OTHER}".split(),
        f"1,000,000.0 ± 0.0 µs {DEFAULT} (default)".split(),
        ["2,000,000.0", "±", "0.0", "µs", "XLA"],
    ]
    assert choice(**INTERPRETED) == (OTHER, True)
    assert str(mla.explain(mla.quant_matmul, *matmul(), **INTERPRETED)).endswith(", tuned")
    for others in matmul(tokens=7), matmul(dtype=F32), matmul(quant="fp8"):
        assert not choice(*others, **INTERPRETED)[1]
    x, projection = matmul()
    rounded = changed(projection, quantizer=changed(projection.quantizer, via_fp16=True))
    assert not choice(x, rounded, **INTERPRETED)[1]
    with targeting("TPU v6e"):
        assert choice() == (DEFAULT, False)
    with use_tilings({"quant_matmul": DEFAULT}):
        assert choice(**INTERPRETED) == (DEFAULT, False)


@pytest.mark.parametrize("on_another_thread", [False, True])
def test_a_winner_reaches_a_jit_that_has_run(times, stand_in, on_another_thread):
    times[OTHER], ran = 0.5, []
    for tiling in DEFAULT, OTHER:
        stand_in[tiling] = lambda result, tiling=tiling: ran.append(tiling) or result
    step = jax.jit(functools.partial(mla.quant_matmul, **INTERPRETED))
    with ThreadPoolExecutor(1) as pool:

        def traces():
            ran.clear()
            pool.submit(step, *matmul()).result() if on_another_thread else step(*matmul())
            return ran

        assert traces() == [DEFAULT]
        assert traces() == []
        tune(**INTERPRETED)
        assert traces() == [OTHER]
        tune(**INTERPRETED)
        assert traces() == []


@pytest.mark.parametrize(
    ("given", "expects_loss", "unnamed", "named"),
    [
        ({OTHER: 0.99}, False, DEFAULT, DEFAULT),
        ({OTHER: (0.5, 0.6, 1.1)}, False, DEFAULT, DEFAULT),
        ({XLA: 0.99}, False, DEFAULT, DEFAULT),
        ({XLA: 0.5, OTHER: 0.7}, False, XLA, OTHER),
        ({XLA: 1.01}, True, XLA, DEFAULT),
        ({OTHER: 0.5}, True, OTHER, OTHER),
    ],
)
def test_only_a_clear_win_counts(
    monkeypatch, times, stand_in, automatic, given, expects_loss, unnamed, named
):
    if expects_loss:
        monkeypatch.setattr(TpuTiling, "expected_loss", lambda *_: "it is small")
    times.update(given)
    assert choice() == (XLA if expects_loss else DEFAULT, False)
    tune()
    assert choice() == (unnamed, True)
    assert choice(**INTERPRETED) == (named, True)
    assert choice(implementation="xla") == (XLA, False)
    reason = mla.explain(mla.quant_matmul, *matmul(), **INTERPRETED).reason
    assert reason.endswith("XLA was faster" if unnamed is XLA else "this tiling won")


def refuse(_):
    raise NotImplementedError("no such layout\nand a long dump")


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda y: y * 1.05, "the result [8, 256] is 4."),
        (lambda y: y.at[3, 5].set(jnp.nan), "not finite"),
        (refuse, "it failed with NotImplementedError: no such layout"),
    ],
)
def test_a_fast_but_faulty_candidate_is_dropped(times, stand_in, fault, reason):
    times[OTHER], stand_in[OTHER] = 0.1, fault
    last = str(tune(**INTERPRETED)).splitlines()[-1]
    assert last.split()[0] == "dropped" and str(OTHER) in last and reason in last
    assert choice(**INTERPRETED) == (DEFAULT, True)


def test_a_candidate_may_fail_only_in_the_timed_program(monkeypatch, times, stand_in):
    def compile_timed(self, trial):
        if OTHER in trial._tilings.values():
            refuse(trial)

    monkeypatch.setattr(calls.Layers, "compile", compile_timed)
    (contest,) = tune(**INTERPRETED).contests
    assert (list(contest.dropped), contest.winner.tiling) == ([OTHER], DEFAULT)


def test_a_faulty_default_gives_way(times, stand_in, automatic):
    times[OTHER], stand_in[DEFAULT] = 1.5, jnp.negative
    tune()
    assert choice() == (OTHER, True)
    stand_in[OTHER] = refuse
    with pytest.warns(UserWarning, match="every tiling of quant_matmul was dropped"):
        tune()
    assert choice() == (XLA, True)
    with pytest.raises(ValueError, match="cannot run: autotune dropped every tiling"):
        choice(**INTERPRETED)


def test_one_wrong_bit_in_a_write_is_found(monkeypatch, times):
    kernel = write_kernel.write_rows

    def spoilt(operands, tiling, device):
        array = kernel(operands, tiling, device)
        if tiling.unit_rows == 1:
            return array
        bits = jax.lax.bitcast_convert_type(array, jnp.uint16)
        return jax.lax.bitcast_convert_type(bits ^ jnp.zeros_like(bits).at[1, 0, 0].set(1), BF16)

    monkeypatch.setattr(write_kernel, "write_rows", spoilt)
    cache, before = used_cache(SMALL_V3, 2, layout="packed")
    rows = normal(2, 128), normal(2, 32)
    (contest,) = mla.autotune(mla.write_cache, cache, *rows, [5, 9], **INTERPRETED).contests
    assert list(contest.dropped.values()) == ["it writes other bytes than XLA"]
    assert contest.winner.tiling.unit_rows == 1
    assert_same_bytes(cache, before)


@pytest.fixture
def few_candidates(monkeypatch):
    """Keeps each stage's default, and for preprocess the one that does not fuse the write."""
    candidates = Tiling.candidates.__func__

    def few(cls, operands, device):
        default, *others = candidates(cls, operands, device)
        return [default, *(t for t in others if not getattr(t, "fuses_write", True))]

    monkeypatch.setattr(Tiling, "candidates", classmethod(few))


@pytest.mark.long
def test_no_kernel_of_a_selection_is_dropped(times):
    cache, batch = filled(SMALL_V32, [(1, 200)], "fp8_ds_mla", with_new=False, layout="packed")
    arguments = normal(1, 256), normal(1, 128), small_weights(SMALL_V32), cache, *batch
    tuned = mla.autotune(mla.indexer, *arguments, **INTERPRETED)
    assert {"index_scores", "top_k"} <= {contest.key.stage for contest in tuned.contests}
    assert not any(contest.dropped for contest in tuned.contests)


@pytest.mark.long
def test_a_layer_tunes_each_stage(times, few_candidates):
    cache, batch = filled(ONE_HEAD, [(2, 5)], layout="packed", with_new=False)
    arguments = normal(2, 256), small_weights(ONE_HEAD), cache, *(b.tolist() for b in batch)
    before = on_host(cache)
    fused = mla.explain(mla.attention_layer, *arguments, **INTERPRETED).stages[0].tiling
    times[changed(fused, fuses_write=False)] = 0.5
    tuned = mla.autotune(mla.attention_layer, *arguments, **INTERPRETED)
    assert "dropped" not in str(tuned)
    assert_same_bytes(cache, before)
    stages = mla.explain(mla.attention_layer, *arguments, **INTERPRETED).stages
    names = ["mla_preprocess", "write_rows", "paged_attention", "project_values", "quant_matmul"]
    assert [(stage.name, stage.is_tuned) for stage in stages] == [(name, True) for name in names]


@pytest.mark.slow
@pytest.mark.parametrize(("ratio", "dtype"), [(0, BF16), (4, "fp8_ds_mla")], ids=str)
def test_no_kernel_of_a_v4_layer_is_dropped(times, few_candidates, ratio, dtype):
    config = v4_config(ratio)
    cache, batch, table = state_before(config, [(1, 200)], dtype, layout="packed")
    arguments = normal(1, 256), small_weights(config), cache, *batch
    tuned = mla.autotune(mla.attention_layer, *arguments, window_table=table, **INTERPRETED)
    assert {"mla_prolog", "window_attention"} <= {contest.key.stage for contest in tuned.contests}
    assert [contest.dropped for contest in tuned.contests if contest.dropped] == []


@pytest.mark.long
def test_a_write_that_stays_fused_is_not_timed(times, few_candidates):
    x, cos, sin = inputs(ONE_HEAD, 2)
    cache = mla.init_cache(ONE_HEAD, 1, layout="packed")
    arguments = x, small_weights(ONE_HEAD), cos, sin, cache, range(2)
    tuned = mla.autotune(mla.mla_preprocess, *arguments, **INTERPRETED)
    assert "write_rows (tpu interpreter)\n  not timed" in str(tuned)
    assert [key.stage for key in tuned.entries()] == ["mla_preprocess"]

    def is_tuned(cache):
        arguments = x, small_weights(ONE_HEAD), cos, sin, cache, range(2)
        return mla.explain(mla.mla_preprocess, *arguments, **INTERPRETED).stages[0].is_tuned

    # The winner holds for any number of pages, but for no other size of page.
    assert is_tuned(mla.init_cache(ONE_HEAD, 9, layout="packed"))
    assert not is_tuned(mla.init_cache(ONE_HEAD, 1, 64, layout="packed"))


@pytest.mark.gpu_kernels
@pytest.mark.skipif(not HAS_GPU_KERNELS, reason="needs JAX 0.11.2")
def test_a_gpu_s_nested_tiling_is_saved(times, few_candidates, tmp_path):
    arguments, gpu = (
        (normal(8, 128), mla.quantize(normal(64, 128), "int8")),
        {"implementation": "gpu", "interpret": True},
    )
    tuned = tune(*arguments, **gpu)
    tuned.save(tmp_path / "tuning.json")
    forget()
    assert mla.load_tuning(tmp_path / "tuning.json") == 1
    assert choice(*arguments, **gpu) == (tuned.contests[0].winner.tiling, True)
    assert not choice(*arguments, **INTERPRETED)[1]


@pytest.mark.gpu_kernels
@pytest.mark.skipif(not HAS_GPU_KERNELS, reason="needs JAX 0.11.2")
def test_the_expanded_form_is_tuned(times, few_candidates):
    cache, batch = filled(ONE_HEAD, [(3, 5)], with_new=False)
    arguments = normal(3, 256), small_weights(ONE_HEAD, None), cache, *(b.tolist() for b in batch)
    options = {"form": "expanded", "implementation": "gpu", "interpret": True}
    tuned = mla.autotune(mla.attention_layer, *arguments, **options)
    assert "dropped" not in str(tuned)
    stages = mla.explain(mla.attention_layer, *arguments, **options).stages
    assert [stage.is_tuned for stage in stages if "attention" in stage.name] == [True]


def test_a_method_of_parallel_is_tuned_for_one_share(times, stand_in):
    times[OTHER], (x, projection) = 0.5, matmul(tokens=16)
    x, method = jax.device_put(x, jax.devices()[3]), parallel(2, 1, AxisType.Explicit).quant_matmul
    mla.autotune(method, x, projection, **INTERPRETED)
    (stage,) = mla.explain(method, x, projection, **INTERPRETED).stages
    assert (stage.tiling, stage.is_tuned) == choice(**INTERPRETED) == (OTHER, True)


def test_with_only_xla_it_says_so():
    arguments = matmul()
    lines = str(tune(*arguments)).splitlines()
    assert lines[0] == "Nothing was tuned: only XLA runs this call."
    assert lines[1].startswith("quant_matmul stays on XLA: the target is cpu")
    assert "it was asked for" in str(tune(*arguments, implementation="xla"))
    assert "an empty batch" in str(tune(*matmul(tokens=0), **INTERPRETED))


def test_what_cannot_be_timed_is_refused(monkeypatch):
    x, projection = matmul()
    with pytest.raises(TypeError, match="op is init_cache, expected an op"):
        mla.autotune(mla.init_cache, SMALL_V3, 1)
    with pytest.raises(TypeError, match="x holds a ShapeDtypeStruct, expected arrays with values"):
        tune(jax.ShapeDtypeStruct(x.shape, x.dtype), projection)
    with pytest.raises(TypeError, match="x holds a tracer"):
        jax.jit(tune)(x, projection)
    with pytest.raises(TypeError, match="autotune was called in a trace"):
        jax.jit(tune)()
    with targeting("TPU7x"), pytest.raises(ValueError, match="is for TPU7x, expected 'cpu'"):
        tune()
    monkeypatch.setattr(jax, "process_count", lambda: 2)
    with pytest.raises(ValueError, match="JAX has 2 processes, expected one"):
        tune(**INTERPRETED)


def test_a_refused_call_leaves_the_cache_alive():
    cache, before = used_cache(SMALL_V3, 1)
    with pytest.raises(ValueError, match="slots holds 128"):
        mla.autotune(mla.write_cache, cache, normal(1, 128), normal(1, 32), [128], **INTERPRETED)
    assert_same_bytes(cache, before)
