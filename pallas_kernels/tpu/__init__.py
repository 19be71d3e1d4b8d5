"""What the TPU kernels are built from."""
