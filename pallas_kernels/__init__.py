"""The kernels behind mla_jax: arrays in, arrays out. Internal; mla_jax validates users' input.

Each kernel has a folder, with its operands, a checked entry, and a tiling and a body for each
platform. `common`, `tpu` and `gpu` hold what they are built from.
"""
