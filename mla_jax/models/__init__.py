"""Configs, RoPE, and the weights of each family of models."""
