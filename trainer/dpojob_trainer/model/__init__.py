"""Finding, loading and adapting a model."""
