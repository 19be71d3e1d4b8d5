"""Writes rows into one array of a cache, in place."""
