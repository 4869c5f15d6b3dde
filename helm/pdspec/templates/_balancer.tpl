{{/* The chart's own part of a balancer's pod. A worker is found under the role that it started in, whichever it has now. */}}
{{- define "pdspec.balancer" -}}
container:
  name: balancer
  command: [pdspec, lb]
  args:
    - {{ printf "--host=%s" .Values.balancer.host | quote }}
    - --port={{ .Values.balancer.port }}
    {{- range list "prefill" "decode" }}
    - --{{ . }}=http://{{ include "pdspec.name" $ }}-{{ . }}.{{ $.Release.Namespace }}.svc:{{ $.Values.workers.port }}
    {{- end }}
    - --drain-timeout={{ .Values.drainSeconds }}
    - --log-format=json
    {{- if .Values.balancer.autoBalance }}
    - --auto-balance
    {{- end }}
    {{- range .Values.balancer.args }}
    - {{ quote . }}
    {{- end }}
  env:
    {{- include "pdspec.secretEnv" (list $ "PDSPEC_CLUSTER_TOKEN" "cluster-token" false) | nindent 4 }}
    {{- include "pdspec.secretEnv" (list $ "PDSPEC_API_KEY" "api-key" true) | nindent 4 }}
  ports:
    - {name: http, containerPort: {{ .Values.balancer.port }}}
  startupProbe:
    httpGet: {path: /health, port: http}
    periodSeconds: 2
    failureThreshold: 60
  readinessProbe:
    httpGet: {path: /ready, port: http}
    periodSeconds: 2
    timeoutSeconds: 5
  livenessProbe:
    httpGet: {path: /health, port: http}
    timeoutSeconds: 10
  lifecycle:
    preStop:  # requests still arrive until every node has heard that this pod is going
      exec: {command: [sleep, "10"]}
  resources: {{ toJson .Values.balancer.resources }}
  securityContext:
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
{{- end }}
