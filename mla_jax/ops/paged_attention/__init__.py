"""Attention in the absorbed form, over a paged cache."""
