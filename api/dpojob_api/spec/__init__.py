"""What a user writes: the models of a DPOJob and its spec, and how they are read."""
