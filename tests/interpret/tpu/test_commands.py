"""`demo` and `check`, where they plan or run TPU kernels."""

import jax
import pytest

import mla_jax as mla
from mla_jax.__main__ import main
from mla_jax.runtime.unproved import UNPROVED
from mla_jax.tools import check, workers
from mla_jax.tools.cases import SCALED_ROWS, Backend
from mla_jax.tools.catalog import all_checks


def test_demo(small_models, capsys):
    assert main(["demo"]) == 0
    printed = capsys.readouterr().out
    assert "RACE" not in printed
    assert printed.count("runs xla") == printed.count("runs tpu") == 2
    assert printed.count("the cache stayed in its buffer") == 8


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


def test_the_cases_have_every_unproved_kernel(on_a_tpu, monkeypatch):
    """Each is only planned, and ends at its first op with stages."""
    texts = "weights alone", "one token", "long rows", "16 heads, no rope", "int8 weights"
    texts += "unabsorbed, 16 heads, 3", "V3.2, fp8_ds_mla", "modes 2 and 3", "modes 1 and 2"
    held_back = set()

    def bind(backend, op):
        def plan(*arguments, **options):
            stages = mla.explain(op, *arguments, **options).stages
            held_back.update(name for stage in stages for name in stage.unproved)
            raise Planned

        return op if op is mla.prepare_batch else plan

    monkeypatch.setattr(Backend, "bind", bind)
    for case in all_checks():
        if any(text in case.name for text in (*texts, "V4, 5 tokens")):
            with pytest.raises(Planned):
                case.make_trial(0, Backend(None, False)).run()
    assert held_back == set(UNPROVED)
