"""The portable implementation of each op, tuned for CPU."""
