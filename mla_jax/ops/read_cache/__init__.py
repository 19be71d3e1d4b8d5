"""Reads rows from a cache."""
