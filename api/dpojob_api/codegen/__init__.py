"""Generates the CRD and the reference of the spec from the models."""
