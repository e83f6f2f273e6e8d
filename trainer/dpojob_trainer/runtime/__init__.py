"""What every process of a pod needs. Nothing here loads torch."""
