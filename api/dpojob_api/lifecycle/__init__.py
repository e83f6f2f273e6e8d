"""Attempts and restarts: the pure rules that the operator and `dpojob run` share."""
