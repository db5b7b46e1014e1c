"""Pallas Triton kernels for Hopper and Ada. Every matrix dimension is a multiple of `TILE`.

JAX has deprecated this Pallas backend, so these stay small: nothing is fused.
"""
