"""How a pod learns which of its values come from Secrets, which the operator itself never reads."""

SECRET_PREFIX = "DPOJOB_SECRET_"
"""The kubelet repeats each variable that comes from a Secret as DPOJOB_SECRET_<number>_<name>."""
SECRET_PATHS_VARIABLE = "DPOJOB_MOUNTED_SECRETS"
"""A JSON list of the paths at which Secrets are mounted."""
