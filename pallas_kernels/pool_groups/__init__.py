"""The pooling step of V4's compressors."""
