"""Writes exported pages into a cache, in place."""
