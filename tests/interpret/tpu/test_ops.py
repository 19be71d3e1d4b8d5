"""Every test that takes `backend`, in the TPU interpreter. ../conftest.py collects them here."""
