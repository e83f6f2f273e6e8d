# KTO, from single answers with a thumb up or down, on one GPU.
# It needs a claim named "work" with your rows and 20 GB free.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: kto
spec:
  model:
    source: Qwen/Qwen2.5-7B-Instruct
  data:
    train: {source: pvc://work/feedback.jsonl} # {"prompt": ..., "completion": ..., "label": true}
    evalFraction: 0.05
  lora: {}
  loss:
    type: kto # If one label is far rarer, the job warns and gives a desirableWeight.
  training:
    globalBatchSize: 32
    learningRate: 5e-6
  workers:
    gpusPerReplica: 1
    resources:
      requests: {cpu: 4, memory: 48Gi}
  output:
    destination: pvc://work/kto
