"""One rank's attempt. Start reading at `run.py`."""
