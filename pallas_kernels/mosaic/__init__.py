"""What the Mosaic GPU kernels of attention and of the grouped product are built from."""
