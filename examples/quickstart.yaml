# Teaches a small model to give straight answers, on two CPU ranks. `make demo` runs this file.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: quickstart
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    # Under `dpojob run`, a relative path starts at this file's folder.
    train: {source: data/train.jsonl}
    eval: {source: data/eval.jsonl}
  lora: {rank: 8, alpha: 16}
  training:
    globalBatchSize: 8
    learningRate: 5e-4
  zero:
    stage: 3
  workers:
    gpusPerReplica: 0
    processesPerReplica: 2
  output:
    destination: ../output/quickstart
