"""Online training: the model writes the answers, and a judge picks."""
