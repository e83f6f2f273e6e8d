"""All code that touches sharded weights. Every function here is collective: each rank must call it."""
