"""From examples to the log-probabilities of their completions."""
