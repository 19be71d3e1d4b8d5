"""The V2/V3 family's part of the `qkv` kernels: a latent, a rope key and absorbed queries."""
