"""From a file of preference pairs to the micro-batches of each step."""
