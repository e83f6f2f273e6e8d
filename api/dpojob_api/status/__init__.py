"""What a job reports: its status, and why it failed."""
