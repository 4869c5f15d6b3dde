{{- range $role := list "prefill" "decode" }}
{{- $own := index $.Values $role }}
{{- $grouped := gt ($own.nodes | default 1 | int) 1 }}
{{- $target := dict "apiVersion" "apps/v1" "kind" "Deployment" "name" (printf "%s-%s" (include "pdspec.name" $) $role) }}
{{- if $grouped }}
{{- /* Its controller makes a Service of its name, so that cannot be the role's. */}}
{{- $target = dict "apiVersion" "leaderworkerset.x-k8s.io/v1" "kind" "LeaderWorkerSet" "name" (printf "%s-group" $target.name) }}
{{- if gt (len $target.name) 48 }}
{{- fail (printf "with %s.nodes over 1, %s is too long to name pods; use a shorter release name" $role $target.name) }}
{{- end }}
{{- if eq (include "pdspec.joinPort" $ | int) (int $.Values.workers.port) }}
{{- fail "workers.joinPort must differ from workers.port" }}
{{- end }}
---
apiVersion: {{ $target.apiVersion }}
kind: {{ $target.kind }}
metadata:
  {{- include "pdspec.metadata" (list $ (printf "%s-group" $role)) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  startupPolicy: LeaderCreated  # node 0 cannot be ready before the others have joined
  rolloutStrategy:
    type: RollingUpdate
    rollingUpdateConfiguration:
      maxSurge: {{ $.Values.upgrade.spareGpus | ternary 1 0 }}
      maxUnavailable: {{ $.Values.upgrade.spareGpus | ternary 0 1 }}
  leaderWorkerTemplate:
    size: {{ $own.nodes }}
    restartPolicy: RecreateGroupOnPodRestart
    workerTemplate:
      {{- include "pdspec.workerPod" (list $ $role) | nindent 6 }}
{{- else }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pdspec.metadata" (list $ $role) | nindent 2 }}
spec:
  {{- if not $own.autoscaling.enabled }}
  replicas: {{ $own.replicas }}
  {{- end }}
  minReadySeconds: 5  # for every balancer to find a new pod before an old one goes
  progressDeadlineSeconds: {{ add $.Values.workers.startupSeconds $.Values.drainSeconds 120 }}
  strategy:
    rollingUpdate:
      maxSurge: {{ $.Values.upgrade.spareGpus | ternary 1 0 }}
      maxUnavailable: {{ $.Values.upgrade.spareGpus | ternary 0 1 }}
  selector:
    matchLabels:
      {{- include "pdspec.selector" (list $ $role) | nindent 6 }}
  template:
    {{- include "pdspec.workerPod" (list $ $role) | nindent 4 }}
{{- end }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pdspec.metadata" (list $ $role) | nindent 2 }}
spec:
  clusterIP: None
  publishNotReadyAddresses: true  # balancers judge health themselves, and must still reach a cordoned worker
  selector:
    {{- include "pdspec.selector" (list $ $role) | nindent 4 }}
    {{- if $grouped }}
    leaderworkerset.sigs.k8s.io/worker-index: "0"  # only node 0 serves
    {{- end }}
  ports:
    - {name: http, port: {{ $.Values.workers.port }}}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "pdspec.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {{ toJson $target }}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ eq $role "prefill" | ternary "pdspec_queued_tokens" "pdspec_kv_use" }}}
        target: {type: AverageValue, averageValue: {{ quote $own.autoscaling.target }}}
{{- end }}
{{- end }}
