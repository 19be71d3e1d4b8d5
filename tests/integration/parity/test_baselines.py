import pytest

from mla_jax.tools.bench import libraries
from tests.tools.baselines import BASELINES, assert_baseline_agrees


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(("name", "quant", "cache_dtype", "limit"), BASELINES, ids=str)
@pytest.mark.parametrize("floats", ["bfloat16", "float32"])  # `bench` chooses by the processor.
def test_pytorch_computes_what_we_do(floats, name, quant, cache_dtype, limit):
    """It quantises its inputs in its own way, to 7 bits for int8 and not at all for fp8."""
    own_noise = 0 if quant in ("float", "fp8_block") or name == "attention-16" else 5e-2
    peer = libraries.TorchOnCpu()
    peer.floats = floats
    assert_baseline_agrees(peer, name, quant, cache_dtype, limit + own_noise)
