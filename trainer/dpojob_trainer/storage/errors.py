"""Answers of an object store that callers handle."""

from dpojob_api.status.failures import JobError


class Conflict(Exception):
    """The object is no longer as a conditional write expected it."""


class Unsupported(JobError):
    """The server lacks a part of S3."""
