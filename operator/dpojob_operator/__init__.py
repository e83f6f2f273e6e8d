"""The operator: pure `render` and `decide`, under one reconcile that kopf wakes."""
