# A small model on CPU nodes, with the image of deploy/Dockerfile.cpu.
image:
  tag: 0.1.0-cpu
prefill: &worker
  gpus: 0
  resources:
    requests: {cpu: "2", memory: 4Gi}
    limits: {cpu: "2", memory: 4Gi}
decode: *worker
balancer:
  replicas: 1
workers:
  sharedMemory: 256Mi
upgrade:
  spareGpus: true
