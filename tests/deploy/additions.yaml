# One of each thing that a user may add to the chart's pods.
image:
  digest: sha256:0123456789abcdef0123456789abcdef0123456789abcdef0123456789abcdef
commonLabels: {team: search}
podLabels: {tier: serving}
podAnnotations: {example.com/owner: search}
service:
  annotations: {example.com/internal: "true"}
serviceAccount:
  create: true
  annotations: {example.com/identity: models}
workers:
  podLabels: {pool: shared}
  env:
    - {name: NCCL_DEBUG, value: WARN}
    - name: NODE
      valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
  envFrom:
    - configMapRef: {name: proxy}
  volumes:
    - {name: models, persistentVolumeClaim: {claimName: weights}}
  volumeMounts:
    - {name: models, mountPath: /models, readOnly: true}
  initContainers:
    - {name: doctor, command: [pdspec, doctor], volumeMounts: [{name: cache, mountPath: /cache}]}
  serviceAccountName: reader
decode:
  podLabels: {pool: fast}
  podAnnotations: {example.com/owner: decode}
  env:
    - {name: NCCL_DEBUG, value: INFO}
  envFrom:
    - {secretRef: {name: store}, prefix: STORE_}
  volumes:
    - {name: logs, emptyDir: {}}
  sidecars:
    - name: logs
      image: logs:1
      ports: [{name: metrics, containerPort: 2020}]
      volumeMounts: [{name: logs, mountPath: /logs}]
  priorityClassName: system-cluster-critical
  topologySpreadConstraints:
    - {maxSkew: 1, topologyKey: topology.kubernetes.io/zone, whenUnsatisfiable: ScheduleAnyway}
prefill:
  runtimeClassName: nvidia
balancer:
  env:
    - {name: FORWARDED_ALLOW_IPS, value: 10.0.0.0/8}
  volumes:
    - {name: authority, configMap: {name: authority}}
  volumeMounts:
    - {name: authority, mountPath: /etc/authority}
  initContainers:
    - {name: proxy, image: proxy:1, restartPolicy: Always}
