# All the weights of a 14B model, on two p5.48xlarge nodes of Amazon EKS, over EFA. It needs:
# - a ReadWriteMany claim named "work" with 700 GB free;
# - the EFA device plugin, and nodes in one zone that set no limit on locked memory;
# - a trainer image whose BASE has libfabric and aws-ofi-nccl, from AWS's EFA installer. The default one has neither.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: efa
spec:
  model:
    source: Qwen/Qwen2.5-14B-Instruct
  data:
    train: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
    eval: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
    maxLength: 2048
  training:
    globalBatchSize: 128 # Over all 16 ranks. The result does not depend on their number.
    warmupRatio: 0.1
  workers:
    replicas: 2
    gpusPerReplica: 8
    image: my-registry/dpojob-trainer:efa
    resources:
      requests: {cpu: 32, memory: 256Gi}
      limits: {vpc.amazonaws.com/efa: 32, hugepages-2Mi: 5Gi} # All of the node's interfaces: 4 on p4d.
    env:
      # Fail if there is no EFA. NCCL would otherwise use TCP. An old aws-ofi-nccl calls itself "AWS Libfabric".
      - {name: NCCL_NET, value: Libfabric}
      - {name: FI_PROVIDER, value: efa}
    scratch: {persistentVolumeClaim: {claimName: work}} # One download for both pods.
  timeouts:
    shutdownSeconds: 600 # A checkpoint is 177 GB.
  output:
    destination: pvc://work/efa
