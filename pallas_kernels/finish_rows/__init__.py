"""Norms, rotates, encodes and writes rows that no `qkv` kernel makes, such as an indexer's keys."""
