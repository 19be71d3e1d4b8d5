"""The public ops: each checks its arguments, then hands them to a backend."""
