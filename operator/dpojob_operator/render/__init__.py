"""From a DPOJob to Kubernetes objects. No I/O."""
