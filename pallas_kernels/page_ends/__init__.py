"""Finds the sequences whose past a V4 layer has lost, and records the others' step."""
