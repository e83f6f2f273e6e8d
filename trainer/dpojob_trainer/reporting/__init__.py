"""Log lines, metrics and the status. The command line imports this package without the trainer extra."""
