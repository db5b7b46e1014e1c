"""Reading Hugging Face folders, and the formats of their configs and weights."""
