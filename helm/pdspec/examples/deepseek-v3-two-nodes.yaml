# DeepSeek-V3, with each worker on two nodes of eight GPUs. It needs the LeaderWorkerSet controller.
model:
  path: deepseek-ai/DeepSeek-V3
  args: [--ep-size=16]
prefill: &worker
  replicas: 1
  nodes: 2
  gpus: 8
  resources:
    requests: {cpu: "32", memory: 256Gi}
decode: *worker
workers:
  startupSeconds: 7200
rdma:
  enabled: true
  resource: rdma/ib
cache:
  existingClaim: models
