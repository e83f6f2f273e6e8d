# Online DPO: the model generates two answers to each question, and learns from the one closer to `groundtruth`.
# On one machine, with two CPU ranks: dpojob run examples/online.yaml
# On a cluster, put the data and the destination on a claim, as in cluster.yaml.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: online
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: {source: data/questions.jsonl}
    evalFraction: 0.25
  online:
    maxNewTokens: 32
    judge:
      similarity: {column: groundtruth}
      # Or one of these:
      # rewardModel: {source: OWNER/NAME}
      # python: {function: "judges.py:score", configMap: my-judges}
      # http: {url: "http://judge:8000/v1", model: NAME, apiKeySecret: {name: judge, key: api-key}}
  lora: {rank: 8, alpha: 16}
  training:
    globalBatchSize: 8
    learningRate: 2e-3
  workers:
    gpusPerReplica: 0
    processesPerReplica: 2
  output:
    destination: ../output/online
