"""Moves the elementwise work around the matmuls of `autocast` into their casts, in both passes."""
