"""What the Mosaic GPU kernels are built from."""
