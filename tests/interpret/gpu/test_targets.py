"""Programs that are traced on a GPU's host."""

import pytest

from tests.interpret.hosts import OnAHost, assert_runs_on_the_cpu
from tests.support import SMALL_V3, changed


class TestOnAHost(OnAHost):
    @pytest.fixture
    def platform(self):
        return "gpu"


def test_the_expanded_form_over_cpu_arrays():
    """Only a GPU has a kernel for it."""
    config = changed(SMALL_V3, qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128)
    assert_runs_on_the_cpu("gpu", config, {}, form="expanded")
