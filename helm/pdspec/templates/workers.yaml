{{- if and (regexMatch "EAGLE|STANDALONE" .Values.drafter.algorithm) (not .Values.drafter.path) }}
{{- fail (printf "drafter.algorithm %s needs drafter.path" .Values.drafter.algorithm) }}
{{- end }}
{{- range $role := list "prefill" "decode" }}
{{- $own := index $.Values $role }}
{{- $limits := dict }}
{{- if $own.gpus }}{{ $_ := set $limits $.Values.workers.gpuResource $own.gpus }}{{ end }}
{{- if and $.Values.rdma.enabled $.Values.rdma.resource }}{{ $_ := set $limits $.Values.rdma.resource $.Values.rdma.count }}{{ end }}
{{- $flags := dict
  "model-path" $.Values.model.path
  "revision" $.Values.model.revision
  "served-model-name" $.Values.model.servedName
  "dtype" $.Values.model.dtype
  "tp-size" $own.gpus
  "speculative-algorithm" $.Values.drafter.algorithm
  "speculative-draft-model-path" $.Values.drafter.path
  "speculative-draft-model-revision" $.Values.drafter.revision
  "speculative-num-steps" $.Values.drafter.steps
  "speculative-eagle-topk" $.Values.drafter.topk
  "speculative-num-draft-tokens" $.Values.drafter.tokens
  "disaggregation-ib-device" (and $.Values.rdma.enabled $.Values.rdma.devices)
}}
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
    {{- include "pdspec.pod" (list $ $role) | nindent 4 }}
      containers:
        - name: worker
          image: {{ include "pdspec.image" $ }}
          imagePullPolicy: {{ $.Values.image.pullPolicy }}
          command: [pdspec, serve]
          args:
            - --disaggregation-mode={{ $role }}
            - --host=$(POD_IP)
            - --port={{ $.Values.workers.port }}
            - --device={{ $own.gpus | empty | ternary "cpu" "cuda" }}
            - --drain-timeout={{ $.Values.drainSeconds }}
            - --log-format=json
            {{- range $flag, $value := $flags }}
            {{- if $value }}
            - {{ printf "--%s=%v" $flag $value | quote }}
            {{- end }}
            {{- end }}
            {{- range concat $.Values.model.args $own.args }}
            - {{ quote . }}
            {{- end }}
          env:
            - name: POD_IP
              valueFrom: {fieldRef: {fieldPath: status.podIP}}
            - {name: HOME, value: /cache}
            {{- include "pdspec.secretEnv" (list $ "PDSPEC_CLUSTER_TOKEN" "cluster-token" false) | nindent 12 }}
            {{- include "pdspec.secretEnv" (list $ "PDSPEC_API_KEY" "cluster-token" false) | nindent 12 }}
            {{- include "pdspec.secretEnv" (list $ "HF_TOKEN" "hub-token" true) | nindent 12 }}
            {{- with $.Values.workers.env }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          ports:
            - {name: http, containerPort: {{ $.Values.workers.port }}}
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            failureThreshold: {{ div $.Values.workers.startupSeconds 5 }}
          readinessProbe:
            httpGet: {path: /ready, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          resources: {{ merge (deepCopy $own.resources) (dict "limits" $limits) | toJson }}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
              {{- if $.Values.rdma.enabled }}
              add: [IPC_LOCK]
              {{- end }}
          volumeMounts:
            - {name: cache, mountPath: /cache}
            - {name: shm, mountPath: /dev/shm}
            - {name: tmp, mountPath: /tmp}
      volumes:
        - name: cache
          {{- with $.Values.cache.existingClaim }}
          persistentVolumeClaim: {claimName: {{ quote . }}}
          {{- else }}
          emptyDir: {}
          {{- end }}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: {{ quote $.Values.workers.sharedMemory }}}}
        - {name: tmp, emptyDir: {}}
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
  ports:
    - {name: http, port: {{ $.Values.workers.port }}}
{{- if $own.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "pdspec.metadata" (list $ $role) | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "pdspec.name" $ }}-{{ $role }}}
  minReplicas: {{ $own.autoscaling.minReplicas }}
  maxReplicas: {{ $own.autoscaling.maxReplicas }}
  metrics:
    - type: Pods
      pods:
        metric: {name: {{ eq $role "prefill" | ternary "pdspec_queued_tokens" "pdspec_kv_use" }}}
        target: {type: AverageValue, averageValue: {{ quote $own.autoscaling.target }}}
{{- end }}
{{- end }}
