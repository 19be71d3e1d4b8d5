"""DeepSeek-V4's part of the `qkv` kernels: every head and the kv row are normed and rotated."""
