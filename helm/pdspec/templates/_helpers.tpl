{{/*
`helm upgrade --reuse-values` keeps an older chart's defaults in place of values.yaml.
So every template must bear the absence of a value that release c524d3b did not have.
*/}}

{{- define "pdspec.name" -}}
{{- (contains "pdspec" .Release.Name) | ternary .Release.Name (printf "%s-pdspec" .Release.Name) | trunc 54 | trimSuffix "-" -}}
{{- end }}

{{- define "pdspec.image" -}}
{{- $image := .Values.image }}
{{- if not $image.digest }}
{{- printf "%s:%s" $image.repository ($image.tag | default .Chart.AppVersion) }}
{{- else if $image.tag }}
{{- printf "%s:%s@%s" $image.repository $image.tag $image.digest }}
{{- else }}
{{- printf "%s@%s" $image.repository $image.digest }}
{{- end }}
{{- end }}

{{/* Empty for the namespace's default account. */}}
{{- define "pdspec.serviceAccount" -}}
{{- $account := .Values.serviceAccount | default dict }}
{{- $account.name | default ($account.create | empty | ternary "" (include "pdspec.name" .)) }}
{{- end }}

{{- define "pdspec.joinPort" -}}
{{- .Values.workers.joinPort | default 29500 }}
{{- end }}

{{/* The first of some arguments that is a flag of that pattern, or nothing. Takes (list pattern arguments). */}}
{{- define "pdspec.findFlag" -}}
{{- $found := list }}
{{- range $argument := last . }}
{{- if regexMatch (printf "^--(%s)(=|$)" (first $)) $argument }}{{ $found = append $found $argument }}{{ end }}
{{- end }}
{{- first $found | default "" }}
{{- end }}

{{/* The value that lets workers change role, or nothing. */}}
{{- define "pdspec.autoBalance" -}}
{{- if .Values.balancer.autoBalance -}}
balancer.autoBalance
{{- else if include "pdspec.findFlag" (list "auto-balance" .Values.balancer.args) -}}
--auto-balance in balancer.args
{{- end }}
{{- end }}

{{/* Gives a name to a value, or refuses if it is taken. Takes (list owners kind name value); owners is a dict by name. */}}
{{- define "pdspec.take" -}}
{{- $owners := index . 0 }}
{{- $name := index . 2 | toString }}
{{- $value := index . 3 }}
{{- with get $owners $name }}
{{- fail (printf "%s has the %s %q, which %s already uses" $value (index $ 1) $name .) }}
{{- end }}
{{- $_ := set $owners $name $value }}
{{- end }}

{{/* These take (list $ component). Kubernetes refuses an upgrade that changes a selector. */}}
{{- define "pdspec.selector" -}}
app.kubernetes.io/name: pdspec
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
{{- with index . 1 }}
app.kubernetes.io/component: {{ . }}
{{- end }}
{{- end }}

{{/* A third item is more labels. */}}
{{- define "pdspec.metadata" -}}
{{- $root := first . -}}
{{- $more := gt (len .) 2 | ternary (last .) dict | default dict -}}
name: {{ include "pdspec.name" $root }}{{ with index . 1 }}-{{ . }}{{ end }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "pdspec.selector" . | nindent 2 }}
  app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
  app.kubernetes.io/managed-by: {{ $root.Release.Service }}
  {{- with mergeOverwrite (dict) ($root.Values.commonLabels | default dict) $more }}
  {{- toYaml . | nindent 2 }}
  {{- end }}
{{- end }}

{{/* Selects the pods of both worker roles. */}}
{{- define "pdspec.everyWorker" -}}
matchLabels:
  {{- include "pdspec.selector" (list . "") | nindent 2 }}
matchExpressions:
  - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
{{- end }}
