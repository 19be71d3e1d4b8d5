"""A projection, in any kind of quantisation."""
