"""The trainer: a supervisor, torchrun, and the ranks that run DPO on DeepSpeed."""
