# A quantised mixture of experts that drafts with its own MTP layer. Each worker is two nodes of eight 80 GB GPUs.
# It needs the LeaderWorkerSet controller, Multus, an RDMA device plugin, and the two ReadWriteMany claims.
model:
  path: deepseek-ai/DeepSeek-V3  # published in FP8, which needs no flag
  args: [--ep-size=16]  # each rank holds 16 whole experts
drafter:
  algorithm: MTP
prefill: &worker
  replicas: 1
  nodes: 2
  gpus: 8
  resources:
    requests: {cpu: "32", memory: 256Gi}  # the chart adds half of hicache.size
decode: *worker
workers:
  startupSeconds: 7200
rdma:
  enabled: true
  resource: rdma/ib
  networks: [rdma-net]  # your NetworkAttachmentDefinition
cache:
  existingClaim: models
hicache:
  size: 1000  # well over the 414 GB of a worker's KV pools
  existingClaim: kv-pages
