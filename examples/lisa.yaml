# LISA: a few layers train at a time, so that a 7B model needs gradients and optimizer state for only those.
# On one 80 GB GPU. It needs a claim named "work" with 200 GB free.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: lisa
spec:
  model:
    source: Qwen/Qwen2.5-7B-Instruct
  data:
    train: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: train_prefs}
    eval: {source: hf://HuggingFaceH4/ultrafeedback_binarized, split: test_prefs}
  # Two layers, drawn anew every 20 steps. The embedding, the last norm and the head always train.
  lisa: {activeLayers: 2, everySteps: 20}
  training:
    globalBatchSize: 32
    learningRate: 5e-6
    warmupRatio: 0.1
  workers:
    gpusPerReplica: 1
    resources:
      requests: {cpu: 4, memory: 96Gi} # Inactive layers keep their fp32 weights here: up to 30 GB.
  timeouts:
    shutdownSeconds: 300 # A checkpoint grows to 43 GB, once every layer has been drawn.
  output:
    destination: pvc://work/lisa
