"""Generates the CRD and the manual's reference pages from the models."""
