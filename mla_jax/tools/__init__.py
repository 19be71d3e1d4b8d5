"""`python -m mla_jax`."""
