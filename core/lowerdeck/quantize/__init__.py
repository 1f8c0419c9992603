"""One quantization stage, driven by what the rules of each target accept."""
