"""Post-training methods that reduce quantization error in the same number formats."""
