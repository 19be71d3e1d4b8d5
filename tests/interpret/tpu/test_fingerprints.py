"""The default TPU kernels are those that the compiler accepted. Nothing is compiled or run."""

import pytest

from tests.interpret.tpu import fingerprints


@pytest.mark.skipif(
    not fingerprints.LEDGER.exists(), reason="no TPU compiler has been run with this JAX"
)
@pytest.mark.parametrize("name", fingerprints.CALLS)
def test_a_default_kernel_is_the_module_that_the_compiler_accepted(name):
    """If this fails, undo the change, or record the ledger again after `make test-tpu`."""
    found = fingerprints.fingerprints(fingerprints.kernels_of_call(name))
    assert found and found == fingerprints.read_ledger()["calls"][name]
