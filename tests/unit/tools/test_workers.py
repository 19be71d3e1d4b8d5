import functools
import os
import time

import pytest

from mla_jax.tools import workers
from tests.support import SLOW


# A process that sees the devices imports everything anew.
@pytest.mark.parametrize("hides_devices", [True, pytest.param(False, marks=SLOW)])
def test_an_error_an_abort_or_a_hang_costs_one_task(hides_devices):
    worker = workers.Worker(hides_devices=hides_devices)
    assert "ValueError" in worker.run(functools.partial(int, "x"), 60).reason
    assert "ended with code 7" in worker.run(functools.partial(os._exit, 7), 60).reason
    first = worker.run(os.getpid, 60)
    assert worker.run(functools.partial(time.sleep, 600), 0.1).reason == "no result within 0.1 s"
    assert worker.run(os.getpid, 60) not in (first, os.getpid())
    worker.stop()


def test_a_compiler_has_a_new_process_without_devices(monkeypatch):
    monkeypatch.delenv("TPU_SKIP_MDS_QUERY")
    assert workers.in_child(os.getenv, "TPU_SKIP_MDS_QUERY") == "1"
    assert len({os.getpid(), workers.in_child(os.getpid), workers.in_child(os.getpid)}) == 3
    with pytest.raises(RuntimeError, match="(?s)Traceback.*ValueError: invalid literal"):
        workers.in_child(int, "x", base=2)
    with pytest.raises(RuntimeError, match="ended with code 7"):
        workers.in_child(os._exit, 7)
