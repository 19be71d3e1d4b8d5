"""Writes rows into a cache, in place."""
