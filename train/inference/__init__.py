"""Running a trained model on one device: the forward pass, scoring and decoding."""
