"""Programs that are traced on a GPU's host."""

import pytest

from tests.interpret.hosts import OnAHost


class TestOnAHost(OnAHost):
    @pytest.fixture
    def platform(self):
        return "gpu"
