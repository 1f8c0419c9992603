"""Wins back accuracy that quantization loses, and widens layers to meet a floor."""
