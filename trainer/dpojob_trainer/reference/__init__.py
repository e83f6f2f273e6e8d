"""The reference model and its log-probabilities."""
