# Continues from a LoRA adapter of supervised fine-tuning, on one GPU. The reference is the model with that adapter.
# It needs a claim named "work" with the adapter, your pairs and 20 GB free.
apiVersion: dpojob.dev/v1alpha1
kind: DPOJob
metadata:
  name: sft-adapter
spec:
  model:
    source: Qwen/Qwen2.5-7B-Instruct # The model that the adapter was trained on.
    adapter: pvc://work/sft # As PEFT saved it. If the folder has a tokenizer, that is used.
  data:
    train: {source: pvc://work/pairs.jsonl}
    evalFraction: 0.05
  # Trains that adapter, in its own rank and modules. Without this line it is merged in, and all the weights train.
  lora: {}
  loss:
    sftWeight: 0.2 # Keeps the chosen answers likely. DPO alone can lower their likelihood.
  training:
    globalBatchSize: 32
    learningRate: 5e-6
  workers:
    gpusPerReplica: 1
    resources:
      requests: {cpu: 4, memory: 48Gi}
  output:
    destination: pvc://work/sft-then-dpo # adapter/ takes the old one's place, and model/ has it merged in.
