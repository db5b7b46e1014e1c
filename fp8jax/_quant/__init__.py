"""Formats, recipes, the quantized array, the operand, the descriptors of a cast and a GEMM, and scale state."""
