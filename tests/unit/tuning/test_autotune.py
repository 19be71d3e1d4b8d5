"""`autotune`, with XLA standing in for a kernel."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import pytest
from jax.sharding import AxisType

import mla_jax as mla
from mla_jax.runtime.stages import use_tilings
from mla_jax.tuning import calls
from pallas_kernels.quant_matmul.tpu_tiling import TpuTiling
from tests.mesh.cases import parallel
from tests.support import (
    F32,
    INTERPRETED,
    SMALL_V3,
    assert_same_bytes,
    changed,
    normal,
    targeting,
    used_cache,
)
from tests.unit.tuning.small_matmul import DEFAULT, OTHER, XLA, choice, matmul, tune

pytestmark = pytest.mark.usefixtures("no_winners")
ONE_HEAD = changed(SMALL_V3, num_attention_heads=1)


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
