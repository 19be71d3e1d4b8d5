import json

import jax.numpy as jnp
import numpy as np
import pytest

from mla_jax.__main__ import main
from mla_jax.runtime import programs
from mla_jax.tools.bench import bundles, libraries, report, speed, tpu_model, workloads
from mla_jax.tools.bench.child import in_child
from mla_jax.tools.bench.hardware import Hardware
from mla_jax.tools.bench.tpu_compiler import read_dump
from mla_jax.tools.catalog import BENCHMARKS
from tests.tools.baselines import BASELINES, assert_baseline_agrees


@pytest.mark.long
@pytest.mark.parametrize("case", BASELINES, ids=str)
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


def test_a_chunk_over_scaled_rows_has_no_peer(small_models, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_measure_device", lambda: Hardware(1e9, {"bfloat16": 1e9}))
    options = "--ops sparse-chunk --tokens 5 --context 130 --cache fp8_ds_mla --no-torch"
    assert main(["bench", *options.split()]) == 0
    row = capsys.readouterr().out.splitlines()[-2].split()
    assert row[:4] + row[-2:-1] == ["sparse-chunk", "int8", "fp8_ds_mla", "5", "-"]


def test_bench_prints_saves_and_plots(small_models, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(speed, "_measure_device", lambda: Hardware(1e9, {"bfloat16": 1e9}))
    saved, picture = tmp_path / "times.json", tmp_path / "times.png"
    options = ["--ops", "v3-16", "--tokens", "2", "--quant", "fp8", "--cache", "fp8", "--with-xla"]
    assert main(["bench", *options, "--json", str(saved), "--plot", str(picture)]) == 0
    (row,) = json.loads(saved.read_text())
    assert (row["op"], row["tokens"], row["quant"]) == ("v3-16", 2, "fp8")
    assert row["cache"] == "float8_e4m3fn"
    assert {"ours", "xla", "plain"} <= row["seconds"].keys()
    assert "Timed" in capsys.readouterr().out
    assert picture.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    "arguments",
    [
        "bench --tokens 0",
        "bench --json no/such/file",
        "bench cache --tokens 1",
        "report",
        "check --only no_such",
    ],
)
def test_bad_options_are_refused_at_once(arguments):
    with pytest.raises(SystemExit, match="2"):
        main(arguments.split())


LOOP = """
     0   :  { %s1_s0 = smov.u32 0 }
   0x1 LB: > { %2 = dma.hbm_to_vmem [thread:$0] 0, 100, 0, [#allocation1] } /* Start region 1 */
   0x2   : > { %s3_s0 = sadd.s32 1, %s1_s0  ;;  %v4_v0 = vadd.f32 %v5_v1, %v6_v2 }
   0x3   : > { %p7_p0 = scmp.lt.s32.totalorder %s3_s0, 3 }
   0x4   : > { %8 = sbr.rel (%p7_p0) target = $region1  ;;  %9 = dma.done.wait [#allocation1], 100 }
   0x5   : > { %10 = vsyncadd [#allocation1], 4294967196 } /* End region 1 */
"""


@pytest.mark.parametrize(("bandwidth", "cycles"), [(3200, 1 + 3 * 5), (32, 1 + 3 * 102)])
def test_the_model_takes_the_longer_of_compute_and_dma(bandwidth, cycles):
    hardware = Hardware(bandwidth, {}, clock=1, delay_slots=1)
    found = tpu_model.model(bundles.parse(LOOP), hardware, {})
    assert (found.seconds, found.hbm_bytes, found.bundles) == (cycles, 9600, 16)
    with pytest.raises(ValueError, match="never started"):
        tpu_model.model(bundles.parse(LOOP.replace("0, 100, 0", "0, 99, 0")), hardware, {})


DIVISION = """
     0   :  { %1 = sdivrem.u32 47, 10 /* kDivAndRem */ }
   0x1   :  { %2 = sdivrem.u32 23, 20 /* kRem */  ;;  %s3_s0 = spop.drf %1 }
   0x2   :  { %s4_s1 = spop.drf %1 }
   0x3   :  { %s5_s2 = spop.drf %2  ;;  %s6_s0 = smul.u32 100, %s3_s0 }
   0x4   :  { %s7_s1 = smul.u32 10, %s4_s1  ;;  %s8_s0 = sadd.s32 %s6_s0, %s5_s2 }
   0x5   :  { %s9_s0 = sadd.s32 %s8_s0, %s7_s1 }
   0x6   :  { %10 = dma.hbm_to_vmem [thread:$0] 0, %s9_s0, 0, [#allocation1] }
   0x7   :  { %11 = dma.done.wait [#allocation1], 473  ;;  %12 = vsyncadd [#allocation1], -473 }
"""


def test_the_model_pops_a_divisions_results_in_order():
    found = tpu_model.model(bundles.parse(DIVISION), Hardware(1, {}, clock=1), {})
    assert found.hbm_bytes == 473 * 32


@pytest.mark.parametrize("naming", ["17-{kernel}-54-{stage}.txt", "17-55-{kernel}-{stage}.txt"])
def test_a_dump_is_found_under_each_of_libtpus_names(tmp_path, naming):
    for kernel, stage in [("ours.1", "packed-bundles-post-ra"), ("ours.12", "post-ra")]:
        (tmp_path / naming.format(kernel=kernel, stage=stage)).write_text("another")
    with pytest.raises(FileNotFoundError, match="no post-ra of ours.1"):
        read_dump(tmp_path, "ours.1", "post-ra")
    (tmp_path / naming.format(kernel="ours.1", stage="post-ra")).write_text("wanted")
    assert read_dump(tmp_path, "ours.1", "post-ra") == "wanted"


@pytest.mark.tpu_compiler
@pytest.mark.parametrize(("chip", "name"), [("v5e", "v3"), ("v6e", "v3-16"), ("v6e", "v4")])
@pytest.mark.long
def test_decode_is_modelled_near_the_roofline(chip, name):
    found = in_child(report.measure, chip, name, 32, "int8")
    assert 1 <= found["moved_bytes"] / found["floor_bytes"] <= 1.05
    assert 1 <= found["modelled_seconds"] / found["roofline_seconds"] <= 1.15


@pytest.mark.tpu_compiler
def test_report(tmp_path, capsys):
    saved = tmp_path / "report.json"
    options = "--target v7x --quant fp8 --ops matmul --tokens 8 --json"
    assert main(["report", *options.split(), str(saved)]) == 0
    (row,) = json.loads(saved.read_text())
    assert row["ours"]["launches"] == 1 < row["plain"]["launches"]
    assert np.sum(row["ours"]["step_bundles"]) > 1000
    assert "modelled, at 2.2 GHz" in capsys.readouterr().out
