"""Lowers Hugging Face's causal language models, and generates text with the result."""
