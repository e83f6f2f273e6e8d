# TR-DPO: the reference follows the model, which can then move further from where it began.
# All the weights of a 1.5B model, on one 80 GB GPU. It needs a claim named "work" with 100 GB free.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: tr-dpo
spec:
  model:
    source: Qwen/Qwen2.5-1.5B-Instruct
  reference:
    # reference = alpha * policy + (1 - alpha) * reference. With alpha: 1 it is a copy. It works with lora too.
    # Rewards are relative to the current reference, so the margin falls at each sync. Watch likelihoodAccuracy.
    sync: {everySteps: 64, alpha: 0.6}
  data:
    train: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
    eval: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
  training:
    globalBatchSize: 32
    learningRate: 1e-6
    warmupRatio: 0.1
  workers:
    gpusPerReplica: 1
    resources:
      requests: {cpu: 4, memory: 32Gi} # The reference is here, at 4 bytes for each weight.
  timeouts:
    shutdownSeconds: 240 # A checkpoint is 25 GB, with the reference.
  output:
    destination: pvc://work/tr-dpo
