"""Who may write to `output.destination`, and which run it holds. Nothing here loads torch."""
