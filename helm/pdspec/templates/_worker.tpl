{{/* A worker's pod template, which all its nodes share. Takes (list $ role). */}}
{{- define "pdspec.workerPod" -}}
{{- include "pdspec.pod" (append . (include "pdspec.worker" .)) }}
{{- end }}

{{/* The chart's own part of that. */}}
{{- define "pdspec.worker" -}}
{{- $root := first . }}
{{- $role := last . }}
{{- $own := index $root.Values $role }}
{{- $nodes := $own.nodes | default 1 | int }}
{{- $tiers := $root.Values.hicache | default dict }}
{{- $tierVolume := $tiers.volume }}
{{- $tierFolder := and $tierVolume "/hicache" }}
{{- with $tiers.existingClaim }}
{{- if eq . $root.Values.cache.existingClaim }}
{{- /* A pod that has one claim as two volumes may never start. */}}
{{- $tierFolder = "/cache" }}
{{- else }}
{{- $tierVolume = dict "persistentVolumeClaim" (dict "claimName" .) }}
{{- $tierFolder = "/hicache" }}
{{- end }}
{{- end }}
{{- $flags := dict
  "model-path" $root.Values.model.path
  "revision" $root.Values.model.revision
  "served-model-name" $root.Values.model.servedName
  "dtype" $root.Values.model.dtype
  "tp-size" (gt $nodes 1 | ternary (mul $nodes (max $own.gpus 1)) $own.gpus)
  "speculative-algorithm" $root.Values.drafter.algorithm
  "speculative-draft-model-path" $root.Values.drafter.path
  "speculative-draft-model-revision" $root.Values.drafter.revision
  "speculative-num-steps" $root.Values.drafter.steps
  "speculative-eagle-topk" $root.Values.drafter.topk
  "speculative-num-draft-tokens" $root.Values.drafter.tokens
  "disaggregation-ib-device" (and $root.Values.rdma.enabled $root.Values.rdma.devices)
  "hicache-size" (and (or $own.gpus $tierFolder) $tiers.size)
  "hicache-storage-dir" $tierFolder
-}}
container:
  name: worker
  command: [pdspec, serve]
  args:
    - --disaggregation-mode={{ $role }}
    - --host=$(POD_IP)
    - --port={{ $root.Values.workers.port }}
    - --device={{ $own.gpus | empty | ternary "cpu" "cuda" }}
    - --drain-timeout={{ $root.Values.drainSeconds }}
    - --log-format=json
    {{- if gt $nodes 1 }}
    - --nnodes={{ $nodes }}
    - --node-rank=$(LWS_WORKER_INDEX)
    - --dist-init-addr=$(LWS_LEADER_ADDRESS):{{ include "pdspec.joinPort" $root }}
    - --dist-timeout={{ $root.Values.workers.startupSeconds }}
    {{- end }}
    {{- if and $own.gpus $tiers.size }}
    - --enable-hierarchical-cache
    {{- end }}
    {{- range $flag, $value := $flags }}
    {{- if $value }}
    - {{ printf "--%s=%v" $flag $value | quote }}
    {{- end }}
    {{- end }}
    {{- range concat ($root.Values.model.args | default list) ($own.args | default list) }}
    - {{ quote . }}
    {{- end }}
  env:
    - name: POD_IP
      valueFrom: {fieldRef: {fieldPath: status.podIP}}
    - {name: HOME, value: /cache}
    {{- include "pdspec.secretEnv" (list $root "PDSPEC_CLUSTER_TOKEN" "cluster-token" false) | nindent 4 }}
    {{- include "pdspec.secretEnv" (list $root "PDSPEC_API_KEY" "cluster-token" false) | nindent 4 }}
    {{- include "pdspec.secretEnv" (list $root "HF_TOKEN" "hub-token" true) | nindent 4 }}
  ports:
    - {name: http, containerPort: {{ $root.Values.workers.port }}}
  startupProbe:
    httpGet: {path: /health, port: http}
    periodSeconds: 5
    failureThreshold: {{ div $root.Values.workers.startupSeconds 5 }}
  readinessProbe:
    httpGet: {path: /ready, port: http}
    periodSeconds: 5
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {path: /health, port: http}
    timeoutSeconds: 10
    failureThreshold: 6
  resources: {{ include "pdspec.workerResources" . }}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities:
      drop: [ALL]
      {{- if $root.Values.rdma.enabled }}
      add: [IPC_LOCK]
      {{- end }}
  volumeMounts:
    - {name: cache, mountPath: /cache}
    - {name: shm, mountPath: /dev/shm}
    - {name: tmp, mountPath: /tmp}
    {{- if $tierVolume }}
    - {name: hicache, mountPath: /hicache}
    {{- end }}
volumes:
  - name: cache
    {{- with $root.Values.cache.existingClaim }}
    persistentVolumeClaim: {claimName: {{ quote . }}}
    {{- else }}
    emptyDir: {}
    {{- end }}
  - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $root.Values.workers.sharedMemory }}}}
  - {name: tmp, emptyDir: {}}
  {{- with $tierVolume }}
  - {{ merge (dict "name" "hicache") . | toJson }}
  {{- end }}
{{- with $root.Values.rdma.networks }}
annotations:
  k8s.v1.cni.cncf.io/networks: {{ kindIs "string" (first .) | ternary (join "," .) (toJson .) | quote }}
{{- end }}
{{- end }}
