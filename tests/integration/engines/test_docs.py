from tests.docs import each_sample
from tests.integration.engines.clients import tpu_inference


@each_sample(with_engines=True)
def test_a_sample_runs_and_checks_its_result(code):
    assert "assert " in code
    tpu_inference("kernels")
    exec(code, {})
