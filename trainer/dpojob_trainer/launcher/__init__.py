"""torchrun, and the stall watchdog beside it. Importing this package must not load torch."""
