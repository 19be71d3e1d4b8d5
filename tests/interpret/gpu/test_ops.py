"""Every test that takes `backend`, in the GPU interpreter. ../conftest.py collects them here."""
