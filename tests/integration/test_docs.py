from tests.docs import each_sample


@each_sample(with_engines=False)
def test_a_sample_runs_and_checks_its_result(code):
    assert "assert " in code
    exec(code, {})
