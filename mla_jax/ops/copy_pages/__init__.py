"""Copies whole pages within a cache, in place."""
