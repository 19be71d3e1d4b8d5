import pytest

from tests.faults.planted import FAULTS
from tests.support import ROOT


@pytest.mark.parametrize("fault", FAULTS, ids=lambda fault: fault.name)
def test_a_planted_fault_still_fits_the_source(fault):
    """If this fails, move the fault to where that code went, and run `make faults`."""
    assert (ROOT / fault.path).read_text().count(fault.right) == 1
