"""Joins the results of attention over disjoint sets of keys."""
