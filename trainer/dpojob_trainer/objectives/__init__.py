"""The losses, and their metrics. `choice.py` gives a job its objective, and no loop knows which."""
