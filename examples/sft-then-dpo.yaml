# DPO on the model that sft.yaml has made, on CPUs. It is the second half of docs/tutorial-sft.md.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: sft-then-dpo
spec:
  model:
    source: ../output/smollm2-135m-sft/model # It has its template now, and is the reference too.
  data:
    train: {source: data/train.jsonl}
    eval: {source: data/eval.jsonl}
  lora: {rank: 8, alpha: 16}
  training:
    globalBatchSize: 8
    learningRate: 1e-4
  workers:
    gpusPerReplica: 0
  output:
    destination: ../output/smollm2-135m-dpo
