import json

import jax.numpy as jnp
import numpy as np
import pytest

from benchmarks import __main__ as benchmarks
from benchmarks.catalog import BENCHMARKS
from mla_jax.__main__ import main
from mla_jax.runtime import programs
from mla_jax.tools.bench import libraries, speed, workloads
from mla_jax.tools.bench.hardware import Hardware
from tests.support import SLOW
from tests.unit.tools.baselines import AROUND_OURS, BASELINES, assert_baseline_agrees

SAMPLE = "attention-16", "matmul"


@pytest.mark.parametrize(
    "case",
    [pytest.param(c, marks=() if c[0] in SAMPLE else SLOW) for c in BASELINES + AROUND_OURS],
    ids=str,
)
def test_the_baseline_computes_what_we_do(small_models, case):
    assert_baseline_agrees(libraries.Jax("cpu"), *case)


@pytest.mark.parametrize("passes", [1, 3])
def test_a_timed_program_runs_every_layer_on_its_own_arrays(monkeypatch, passes):
    def step(x, weight, cache):
        return x * weight, cache + weight

    monkeypatch.setattr(programs, "_count_passes", lambda: passes)
    one = jnp.ones(4)
    program = programs.JaxProgram(workloads.Call(step, (one, one, one), (2,)), layers=2)
    results = program.executable([one * 0, one * 0], [[one, one * 2], [one, one * 5]])
    np.testing.assert_array_equal(np.array(results)[..., 0], [[2, 2 * passes], [5, 5 * passes]])


def test_the_layers_outgrow_the_l2_cache():
    for benchmark in BENCHMARKS.values():
        size = benchmark.make(workloads.Setup("gpu", has_data=False), 1).floor_bytes
        assert programs.count_layers(size) * size > 100e6


@SLOW
def test_a_chunk_over_scaled_rows_has_no_peer(small_models, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_measure_device", lambda: Hardware(1e9, {"bfloat16": 1e9}))
    options = "--ops sparse-chunk --tokens 5 --context 130 --cache fp8_ds_mla --no-torch"
    assert benchmarks.main(["bench", *options.split()]) == 0
    row = capsys.readouterr().out.splitlines()[-2].split()
    assert row[:4] + row[-2:-1] == ["sparse-chunk", "int8", "fp8_ds_mla", "5", "-"]


def test_an_op_is_left_out_for_weights_that_it_cannot_take(small_models, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_measure_device", lambda: Hardware(1e9, {"bfloat16": 1e9}))
    options = "--ops npu-prolog --tokens 2 --quant float int8 --no-torch"
    assert main(["bench", *options.split()]) == 0
    *_, left_out, row, _ = capsys.readouterr().out.splitlines()
    assert left_out.endswith("so it leaves out ['float'].")
    assert row.split()[:2] == ["npu-prolog", "int8"]


def test_bench_prints_saves_and_plots(small_models, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(speed, "_measure_device", lambda: Hardware(1e9, {"bfloat16": 1e9}))
    saved, picture = tmp_path / "times.json", tmp_path / "times.png"
    options = ["--ops", "v3-16", "--tokens", "2", "--quant", "fp8", "--cache", "fp8", "--with-xla"]
    options += ["--no-torch", "--json", str(saved), "--plot", str(picture)]
    assert main(["bench", *options]) == 0
    (row,) = json.loads(saved.read_text())
    assert (row["op"], row["tokens"], row["quant"]) == ("v3-16", 2, "fp8")
    assert row["cache"] == "float8_e4m3fn"
    assert {"ours", "xla", "plain"} == row["seconds"].keys()
    assert "Timed" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")
