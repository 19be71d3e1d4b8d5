"""Two processes over `jax.distributed`, on loopback. Run as a module, this is one of them."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils

import mla_jax as mla
from tests.mesh.cases import CONFIG, parallel, two_steps
from tests.support import ROOT, assert_same_bytes, normal, token_errors
from tests.unit.checkpoint.writing import plain, save_layers

QUANTS = "int8", "fp8"


def test_two_processes_match_one_device(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as server:
        address = f"127.0.0.1:{server.getsockname()[1]}"
    checkpoint = save_layers(tmp_path / "model", CONFIG, [plain] * 2)
    direct = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    workers = [
        subprocess.Popen(
            [sys.executable, "-m", __name__, address, str(rank), tmp_path],
            cwd=ROOT,
            env=direct,
        )
        for rank in range(2)
    ]
    try:
        assert [worker.wait(200) for worker in workers] == [0, 0]
    finally:
        for worker in workers:
            worker.kill()
    for quant in QUANTS:
        want = two_steps(mla, mla.load_layer(checkpoint, 1, quant=quant)).out
        saved = mla.load_layers(tmp_path / f"{quant}-saved")
        assert_same_bytes(saved, mla.load_layers(checkpoint, quant=quant))
        assert token_errors(np.load(tmp_path / f"{quant}.npy"), want).max() < 6e-3


def work(address, rank, folder):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(
        address,
        2,
        int(rank),
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    # The second way round, the sum over heads crosses the processes.
    for quant, (data, heads) in zip(QUANTS, [(2, 2), (1, 4)], strict=True):
        ops = parallel(data, heads)
        weights = ops.load_layers(Path(folder, "model"), quant=quant)
        assert not weights.value_up.is_fully_addressable
        out = two_steps(ops, weights, data, layer=1).out
        assert not out.is_fully_addressable
        whole = multihost_utils.process_allgather(out, tiled=True)
        sharded = ops.shard(mla.load_layer(Path(folder, "model"), 1, quant=quant))
        assert not sharded.value_up.is_fully_addressable
        same = multihost_utils.process_allgather(two_steps(ops, sharded, data).out, tiled=True)
        assert_same_bytes(same, whole)
        mla.save_layers(Path(folder, f"{quant}-saved"), weights)
        if rank == "0":
            np.save(Path(folder, quant), whole.astype(np.float32))
    # A page goes to the other process's share.
    ops = parallel(2, 2)
    cache = ops.shard(mla.wrap_cache(CONFIG, normal(4, 8, 160), layout="rows"))
    part = jax.device_get(ops.export_pages(cache, [0]))
    assert part.arrays[0].any()
    assert_same_bytes(ops.export_pages(ops.import_pages(cache, part, [3]), [3]), part)
    # The first host fails as it begins to write, and the other does not wait for it.
    with pytest.raises(OSError, match="Not a directory" if rank == "0" else "the first host"):
        mla.save_layers(Path(folder, "model", "config.json", "inside"), weights)


if __name__ == "__main__":
    work(*sys.argv[1:])
