"""Checkpoints: when they are made, what they hold, and how they lie on disk."""
