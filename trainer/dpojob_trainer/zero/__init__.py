"""Sharded weights, and DeepSpeed's internals. Every function here is collective: each rank must call it."""
