"""The DPOJob resource, and the pure rules that follow from one."""

GROUP = "dpojob.dev"
VERSION = "v1alpha1"
API_VERSION = f"{GROUP}/{VERSION}"
KIND = "DPOJob"
PLURAL = "dpojobs"
ATTEMPT_ANNOTATION = f"{GROUP}/attempt"
