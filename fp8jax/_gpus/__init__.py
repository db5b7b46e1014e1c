"""The device that a program is compiled for, what FP8 gains on it, and its tuning table."""
