"""The first process of a pod. It loads no torch, so it stays alive and responsive whatever the ranks do."""
