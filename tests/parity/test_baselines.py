import pytest

from mla_jax.tools.bench import libraries
from tests.tools.baselines import BASELINES, assert_baseline_agrees


@pytest.mark.filterwarnings("ignore:torch.quantize_per_tensor")
@pytest.mark.usefixtures("small_models")
@pytest.mark.parametrize(("name", "quant", "cache_dtype", "limit"), BASELINES, ids=str)
def test_pytorch_computes_what_we_do(name, quant, cache_dtype, limit):
    """It quantises its inputs in its own way, to 7 bits for int8 and not at all for fp8."""
    own_noise = 0 if quant in ("float", "fp8_block") or name == "attention-16" else 5e-2
    assert_baseline_agrees(libraries.TorchOnCpu(), name, quant, cache_dtype, limit + own_noise)
