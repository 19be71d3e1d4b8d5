"""The survey's contest, on the CPU: a contender that fails costs only its own cells."""

import functools
import json
import os

from benchmarks import survey
from benchmarks.catalog import BENCHMARKS
from benchmarks.contest import Contender, Heat, Row
from mla_jax.tools.bench.workloads import Setup
from mla_jax.tools.options import CACHE_DTYPES
from tests.support import SLOW


def taking(seconds, row, workload):
    return lambda: lambda: seconds * row.tokens


def lacking_a_wheel(row, workload):
    if row.tokens == 1:
        raise ModuleNotFoundError("No module named 'peer'")
    return taking(3e-2, row, workload)


def aborting(row, workload):
    return functools.partial(os._exit, 7)


@SLOW
def test_a_failure_costs_only_its_own_cells(tmp_path, capsys):
    contenders = [
        Contender("ours", functools.partial(taking, 1e-2)),
        Contender("absent", lacking_a_wheel),
        Contender("broken", aborting),
    ]
    rows = [Row("attention-16", tokens, context=128) for tokens in (1, 2)]
    assert survey.run_round([Heat(rows, contenders)], tmp_path / "round.json")
    first, second = json.loads((tmp_path / "round.json").read_text())
    assert {who: own["median"] for who, own in first["seconds"].items()} == {"ours": 1e-2}
    assert second["seconds"].keys() == {"ours", "absent"}
    assert first["failures"] == {
        "absent": "ModuleNotFoundError: No module named 'peer'",
        "broken": "the process ended with code 7",
    }
    assert "broken: the process ended with code 7" in capsys.readouterr().out


def test_every_row_of_the_survey_is_a_benchmark():
    for heat in (heat for heats in survey.ROUNDS.values() for heat in heats):
        row = heat.rows[0]
        setup = Setup("cpu", row.quant, CACHE_DTYPES[row.cache], False, row.context)
        workload = BENCHMARKS[row.op].make(setup, row.tokens)
        assert workload.plain is not None or heat.contenders == [survey.OURS]
