"""A whole attention module."""
