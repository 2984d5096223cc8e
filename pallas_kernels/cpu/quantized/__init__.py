"""The C++ kernels for quantised weights. matmul/quantized/cpu.py calls them."""
