{{- if (.Values.serviceAccount).create }}
{{- $metadata := include "pdspec.metadata" (list $ "") | fromYaml }}
{{- $_ := set $metadata "name" (include "pdspec.serviceAccount" .) }}
{{- with .Values.serviceAccount.annotations }}{{ $_ := set $metadata "annotations" . }}{{ end }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- toYaml $metadata | nindent 2 }}
{{- end }}
