"""The ranks and their devices."""
