"""Attention in the absorbed form, over a ragged batch and a paged cache."""
