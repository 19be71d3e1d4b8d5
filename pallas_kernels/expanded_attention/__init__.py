"""Causal attention without absorption, over one piece of expanded keys and values."""
