"""The paged write for ordinary keys and values."""
