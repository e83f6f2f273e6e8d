"""The losses, and their metrics."""
