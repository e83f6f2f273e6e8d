# A 70B model with LoRA, on one node with eight 80 GB GPUs. docs/planning.md shows its memory plan.
# It needs a claim named "work" with 200 GB free, and a token that has access to this gated model:
#   kubectl create secret generic hub --from-literal=token=...
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: lora-70b
spec:
  model:
    source: meta-llama/Llama-3.3-70B-Instruct
  data:
    train: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
    eval: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
    maxLength: 2048
  lora: {rank: 16, alpha: 32} # No reference model stays in memory: its log-probabilities are precomputed.
  training:
    globalBatchSize: 64 # The trainer chooses the micro-batch, and here recomputes activations: see `dpojob plan`.
    learningRate: 5e-6
    warmupRatio: 0.1
  workers:
    gpusPerReplica: 8
    resources:
      requests: {cpu: 32, memory: 256Gi}
    env:
      - name: HF_TOKEN
        valueFrom: {secretKeyRef: {name: hub, key: token}}
    # The download is 141 GB. On the claim it outlasts a restart, and cannot fill the node's disk.
    scratch: {persistentVolumeClaim: {claimName: work}}
  output:
    destination: pvc://work/lora-70b
    mergeAdapter: false # Only the adapter. The merged model would take another 141 GB.
