"""The paged cache: its layouts, its row formats, and the batches that address it."""

from mla_jax.cache.cache import Cache

__all__ = ["Cache"]
