"""Exact selection of the highest scores of each row."""
