image:
  repository: pdspec  # build it from deploy/, and push it where your nodes can pull it
  tag: ""  # the chart's appVersion
  digest: ""  # sha256:..., which pins the image whatever its tag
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
  # For this role alone; `workers` explains them.
  podLabels: {}
  podAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  initContainers: []
  sidecars: []
  serviceAccountName: ""
  priorityClassName: ""
  runtimeClassName: ""
  topologySpreadConstraints: []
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
  # For this role alone; `workers` explains them.
  podLabels: {}
  podAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  initContainers: []
  sidecars: []
  serviceAccountName: ""
  priorityClassName: ""
  runtimeClassName: ""
  topologySpreadConstraints: []
  autoscaling:  # needs an adapter that serves Prometheus metrics to Kubernetes
    enabled: false
    minReplicas: 1
    maxReplicas: 4
    target: "700m"  # the share of KV pages held, in thousandths

balancer:
  replicas: 2
  host: 0.0.0.0  # "::" on an IPv6 cluster
  port: 8000
  autoBalance: false  # workers change role as the load changes. Refused together with autoscaling
  args: []
  resources:
    requests: {cpu: "1", memory: 1Gi}
  nodeSelector: {}
  tolerations: []
  affinity: {}
  # For the balancers; `workers` explains them.
  podLabels: {}
  podAnnotations: {}
  env: []
  envFrom: []
  volumes: []
  volumeMounts: []
  initContainers: []
  sidecars: []
  serviceAccountName: ""
  priorityClassName: ""
  runtimeClassName: ""
  topologySpreadConstraints: []

service:
  type: ClusterIP
  port: 8000
  annotations: {}

workers:
  port: 30000
  joinPort: 29500  # where a worker's first pod listens for its others
  gpuResource: nvidia.com/gpu  # the CUDA image needs nodes with driver 580 or later
  sharedMemory: 16Gi  # a limit, for NCCL and UCX
  startupSeconds: 1800  # to download, load and capture graphs
  # Additions to every pod of both roles, in Kubernetes' own forms. A role's lists add to these, and its other values win.
  podLabels: {}
  podAnnotations: {}
  env: []  # this, envFrom and volumeMounts are for pdspec's own container
  envFrom: []
  volumes: []
  volumeMounts: []
  initContainers: []  # a container with no image gets pdspec's. It may mount the chart's volumes, such as cache
  sidecars: []
  serviceAccountName: ""  # in place of serviceAccount's
  priorityClassName: ""
  runtimeClassName: ""
  topologySpreadConstraints: []  # one with no labelSelector spreads the pods of its role

# Pods cannot read each other's GPUs by CUDA IPC, even on one node. Without RDMA, KV goes through host memory and TCP.
rdma:
  enabled: false
  resource: rdma/ib  # as your device plugin names it
  count: 1
  devices: ""  # --disaggregation-ib-device. With it, KV never falls back to TCP
  networks: []  # Multus attachments for each worker pod: [NAMESPACE/]NAME[@INTERFACE], or objects in Multus's form

cache:
  existingClaim: ""  # best ReadWriteMany, so that a model is downloaded once. Without one, each pod has an emptyDir

# Cache tiers behind the KV pool: host memory for a worker on GPUs, and a folder if one is given.
hicache:
  size: 0  # GB of each tier of a worker; 0 is off
  reserveMemory: true  # adds the host tier to the pods' memory. Turn it off for a folder that is larger than memory
  existingClaim: ""  # for the folder. With ReadWriteMany, all workers share it
  volume: {}  # or any other source, such as {hostPath: {path: /mnt/nvme/pdspec}}

upgrade:
  # With spare GPUs a new pod is ready before an old one goes. Without, one goes first, so keep two decode replicas.
  spareGpus: false
drainSeconds: 120  # for streams to finish after SIGTERM; the grace period is longer than this

secrets:  # changing one of the last three rolls the pods that read it
  existing: ""  # a Secret with the key cluster-token, and perhaps api-key and hub-token
  apiKey: ""  # this and the next are generated at install if empty, and then kept
  clusterToken: ""
  hubToken: ""

serviceAccount:
  create: false
  name: ""  # the release's if it is created, and otherwise the namespace's default
  annotations: {}
  automountToken: false  # pdspec never calls the API server, but a sidecar may

podSecurityContext:
  runAsNonRoot: true
  runAsUser: 1000
  runAsGroup: 1000
  fsGroup: 1000
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
commonLabels: {}  # on every object and pod
podLabels: {}  # this and the next are for the pods of all three roles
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
  annotations: {}  # turn off response buffering and raise the read timeout, or streams stall or are cut

httpRoute:  # needs the Gateway API, 1.2 or later
  enabled: false
  parentRefs: []
  hostnames: []
  annotations: {}
  timeout: 0s  # of a whole response. 0s is none; "" leaves the gateway's default, which may cut a stream at 15 s

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
