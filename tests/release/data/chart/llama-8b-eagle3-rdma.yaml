# Llama-3.1-8B with an EAGLE-3 head, and KV over RDMA. The model is gated: add --set secrets.hubToken=...
model:
  path: meta-llama/Llama-3.1-8B-Instruct
  servedName: llama-3.1-8b
drafter:
  algorithm: EAGLE3
  path: yuhuili/EAGLE3-LLaMA3.1-Instruct-8B
  steps: 3
  topk: 4
  tokens: 16
prefill: &worker
  replicas: 2
  gpus: 1
  resources:
    requests: {cpu: "4", memory: 32Gi}
decode: *worker
rdma:
  enabled: true
  resource: rdma/ib
  devices: mlx5_0
cache:
  existingClaim: models
