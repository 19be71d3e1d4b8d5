import pytest

from mla_jax.__main__ import main
from mla_jax.tools.bench import speed, torch_peer
from mla_jax.tools.bench.hardware import Hardware
from tests.support import sampled
from tests.unit.tools.baselines import BASELINES, assert_baseline_agrees


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(("name", "quant", "cache_dtype", "limit"), BASELINES, ids=str)
@sampled(1, floats=["float32", "bfloat16"])  # `bench` chooses by the processor.
def test_pytorch_computes_what_we_do(floats, name, quant, cache_dtype, limit):
    """It quantises its inputs in its own way, to 7 bits for int8 and not at all for fp8."""
    own_noise = 0 if quant in ("float", "fp8_block") or name == "attention-16" else 5e-2
    peer = torch_peer.TorchOnCpu()
    peer.floats = floats
    assert_baseline_agrees(peer, name, quant, cache_dtype, limit + own_noise)


def test_bench_times_pytorch(small_models, monkeypatch, capsys):
    monkeypatch.setattr(speed, "_measure_device", lambda: Hardware(1e9, {"bfloat16": 1e9}))
    assert main(["bench", "--ops", "v3-16", "--tokens", "2", "--quant", "float"]) == 0
    *_, titles, row, _ = capsys.readouterr().out.splitlines()
    assert titles.split()[-4:] == ["ours", "plain", "torch", "floor"] and row.count("±") == 3
