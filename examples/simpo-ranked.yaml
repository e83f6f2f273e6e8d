# SimPO, which runs no reference, on every pair of each row's ranked answers, on one GPU.
# It needs a claim named "work" with your rows and 20 GB free.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: simpo-ranked
spec:
  model:
    source: Qwen/Qwen2.5-7B-Instruct
  data:
    train: {source: pvc://work/ranked.jsonl} # {"prompt": ..., "answers": [...], "ranks": [2, 1, 4, 3]}
    pairing: all # Four answers give six pairs, and each answer is computed once.
    evalFraction: 0.05
  lora: {}
  loss: {type: simpo, beta: 2, gamma: 1} # For ORPO: {type: orpo, beta: 0.1}
  training:
    globalBatchSize: 48
    learningRate: 5e-6
  workers:
    gpusPerReplica: 1
    resources:
      requests: {cpu: 4, memory: 48Gi}
  output:
    destination: pvc://work/simpo
