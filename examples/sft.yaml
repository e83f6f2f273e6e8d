# Teaches a base model to answer and to stop, on CPUs. It is the first half of docs/tutorial-sft.md.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: sft
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M
    chatTemplateFrom: HuggingFaceTB/SmolLM2-135M-Instruct # Only its template, and none of its weights.
  data:
    columns: {completion: chosen}
    mix:
      - {source: data/train.jsonl, weight: 2}
      - {source: data/questions.jsonl, columns: {completion: groundtruth}}
    eval: {source: data/eval.jsonl}
  loss: {type: sft}
  training:
    globalBatchSize: 8
    learningRate: 1e-4
  workers:
    gpusPerReplica: 0
  output:
    destination: ../output/smollm2-135m-sft
