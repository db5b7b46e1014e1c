"""Mosaic GPU kernels for Hopper. Every matrix dimension is a multiple of `TILE`."""
