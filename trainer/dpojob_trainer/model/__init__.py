"""Finding and loading the model."""
