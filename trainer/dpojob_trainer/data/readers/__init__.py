"""From a file to rows, for each file type."""
