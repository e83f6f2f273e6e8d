"""What makes an export trustworthy, beside the writing of its files."""
