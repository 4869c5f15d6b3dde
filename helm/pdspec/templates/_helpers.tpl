{{- define "pdspec.name" -}}
{{- (contains "pdspec" .Release.Name) | ternary .Release.Name (printf "%s-pdspec" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "pdspec.secret" -}}
{{- .Values.secrets.existing | default (include "pdspec.name" .) -}}
{{- end }}

{{- define "pdspec.image" -}}
{{- printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote -}}
{{- end }}

{{/* The rest take (list $ component). */}}
{{- define "pdspec.selector" -}}
app.kubernetes.io/name: pdspec
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with last . }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{- define "pdspec.metadata" -}}
{{- $root := first . -}}
name: {{ include "pdspec.name" $root }}{{ with last . }}-{{ . }}{{ end }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "pdspec.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{/* A pod template, up to its containers. */}}
{{- define "pdspec.pod" -}}
{{- $values := (first .).Values -}}
{{- $own := index $values (last .) -}}
metadata:
  labels:
    {{- include "pdspec.selector" . | nindent 4 }}
  {{- with $values.podAnnotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  automountServiceAccountToken: false
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
  securityContext: {{ toJson $values.podSecurityContext }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  affinity: {{ toJson $own.affinity }}
{{- end }}

{{/* Takes (list $ variable key optional). */}}
{{- define "pdspec.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "pdspec.secret" (first .) }}, key: {{ index . 2 }}, optional: {{ last . }}}
{{- end }}
