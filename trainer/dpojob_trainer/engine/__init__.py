"""The DeepSpeed engine, with its configuration and its optimizer."""
