import pytest

from mla_jax.checkpoint import convert


@pytest.fixture
def small_slabs(monkeypatch):
    """A small matrix then loads in several slabs, as a real one does."""
    monkeypatch.setattr(convert, "_SLAB_ELEMENTS", 1)
