# All the weights of a 14B model, on two nodes with eight GPUs each, over InfiniBand. It needs:
# - a ReadWriteMany claim named "work" with 700 GB free;
# - an RDMA device plugin, such as the NVIDIA Network Operator's;
# - no limit on locked memory: LimitMEMLOCK=infinity for the nodes' container runtime. These pods are not root, so the
#   IPC_LOCK capability would do nothing for them.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: infiniband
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
    resources:
      requests: {cpu: 32, memory: 256Gi}
      limits: {rdma/rdma_shared_device_a: 1} # Your plugin's name for it is in `kubectl describe node`.
    env:
      - {name: NCCL_NET, value: IB} # Fail if there is no InfiniBand. NCCL would otherwise use TCP, and say nothing.
    scratch: {persistentVolumeClaim: {claimName: work}} # One download for both pods.
  timeouts:
    shutdownSeconds: 600 # A checkpoint is 177 GB.
  output:
    destination: pvc://work/infiniband
