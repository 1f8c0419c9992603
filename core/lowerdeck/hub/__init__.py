"""Loads pretrained models by name or from a folder, through transformers and timm."""
