"""Writes `model/` and `adapter/`, and checks them."""
