apiVersion: v2
name: dpojob
description: A Kubernetes operator for DPO training on DeepSpeed ZeRO
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.31.0-0"
