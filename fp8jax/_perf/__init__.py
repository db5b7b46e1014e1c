"""Timing kernels on a GPU, and entering the fastest into a tuning table."""
