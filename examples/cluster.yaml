# The quickstart on a cluster, in two pods. It needs a PersistentVolumeClaim named "work" that both pods can mount,
# with the files of examples/data/ in its folder "data".
# To try it on one machine: dpojob run examples/cluster.yaml --volume work=DIR
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: straight
spec:
  model:
    source: HuggingFaceTB/SmolLM2-135M-Instruct
  data:
    train: {source: pvc://work/data/train.jsonl}
    eval: {source: pvc://work/data/eval.jsonl}
  lora: {rank: 8, alpha: 16}
  training:
    globalBatchSize: 8
    learningRate: 5e-4
  workers:
    replicas: 2
    gpusPerReplica: 0 # Set the number of GPUs in each pod here.
    resources:
      requests: {cpu: 1, memory: 3Gi}
  output:
    destination: pvc://work/straight
