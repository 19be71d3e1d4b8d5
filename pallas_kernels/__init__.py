"""The kernels behind mla_jax: arrays in, arrays out. Internal; mla_jax validates their input."""
