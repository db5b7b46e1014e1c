"""Writing a trained model as a Hugging Face folder: in BF16, quantized, or as a LoRA adapter beside its base."""
