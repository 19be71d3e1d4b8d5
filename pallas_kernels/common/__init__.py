"""Records and arithmetic that the kernels of every platform, and the XLA path, share."""
