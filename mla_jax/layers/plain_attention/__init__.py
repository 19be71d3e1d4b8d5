"""A layer in plain JAX, with no cache."""
