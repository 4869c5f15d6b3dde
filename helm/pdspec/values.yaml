image:
  repository: pdspec  # build it from deploy/, and push it where your nodes can pull it
  tag: ""  # the chart's appVersion
  pullPolicy: IfNotPresent
  pullSecrets: []

# Both roles get the same model and drafter, since only workers that match are paired.
model:
  path: HuggingFaceTB/SmolLM2-360M-Instruct  # a hub name, or a folder under /cache
  revision: ""
  servedName: ""
  dtype: auto
  args: []  # more flags for every worker
drafter:  # an empty or 0 value takes pdspec's default
  algorithm: ""
  path: ""
  revision: ""
  steps: 0
  topk: 0
  tokens: 0

prefill:
  replicas: 1
  nodes: 1  # pods of each worker. Over 1 needs the LeaderWorkerSet controller
  gpus: 1  # of each pod, so --tp-size is nodes x gpus; 0 runs on CPU, with one rank in each pod
  args: []
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  autoscaling:  # needs an adapter that serves Prometheus metrics to Kubernetes
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: "16384"  # queued prompt tokens for each worker

decode:
  replicas: 1
  nodes: 1  # pods of each worker. Over 1 needs the LeaderWorkerSet controller
  gpus: 1  # of each pod, so --tp-size is nodes x gpus; 0 runs on CPU, with one rank in each pod
  args: []
  resources: {}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  autoscaling:  # needs an adapter that serves Prometheus metrics to Kubernetes
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: "700m"  # the share of KV pages held, in thousandths

balancer:
  replicas: 2
  host: 0.0.0.0  # "::" on an IPv6 cluster
  port: 8000
  args: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}

service:
  type: ClusterIP
  port: 8000

workers:
  port: 30000
  joinPort: 29500  # where a worker's first pod listens for its others
  gpuResource: nvidia.com/gpu  # the CUDA image needs nodes with driver 580 or later
  sharedMemory: 16Gi  # a limit, for NCCL and UCX
  startupSeconds: 1800  # to download, load and capture graphs
  env: []

# Pods cannot read each other's GPUs by CUDA IPC, even on one node. Without RDMA, KV goes through host memory and TCP.
rdma:
  enabled: false
  resource: rdma/ib  # as your device plugin names it
  count: 1
  devices: ""  # --disaggregation-ib-device. With it, KV never falls back to TCP

cache:
  existingClaim: ""  # best ReadWriteMany, so that a model is downloaded once. Without one, each pod has an emptyDir

upgrade:
  # With spare GPUs a new pod is ready before an old one goes. Without, one goes first, so keep two decode replicas.
  spareGpus: false
drainSeconds: 120  # for streams to finish after SIGTERM; the grace period is longer than this

secrets:
  existing: ""  # a Secret with the key cluster-token, and perhaps api-key and hub-token
  apiKey: ""  # this and the next are generated at install if empty, and then kept
  clusterToken: ""
  hubToken: ""

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
podAnnotations: {}
disruptionBudgets: true

networkPolicy:
  enabled: true
  monitoring: []  # NetworkPolicy peers that may reach the workers' HTTP port, such as Prometheus

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecret: ""
  annotations: {}  # turn off response buffering, or streams arrive all at once

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
