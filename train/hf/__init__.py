"""Pretrained models: Hugging Face folders in and out, quantization, evaluation and decoding."""
