"""Measures what quantization costs, and wins it back by mixed precision and recovery."""
