"""The `dpojob` command."""
