"""Mosaic GPU kernels for Hopper. A block is one warpgroup."""
