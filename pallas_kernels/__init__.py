"""The Pallas kernels behind fp8jax: arrays and tile sizes in, arrays out. Not a public interface."""
