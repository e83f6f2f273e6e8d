"""Folders on a volume or in a bucket, behind one interface. Nothing here loads torch, and only `s3` loads botocore."""
