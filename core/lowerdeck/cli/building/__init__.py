"""The parts of `lowerdeck build`. Only its worker processes import torch."""
