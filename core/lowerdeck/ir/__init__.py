"""Reading, editing and running exported programs."""
