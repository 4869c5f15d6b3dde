{{- if not .Values.secrets.existing }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "pdspec.metadata" (list $ "") | nindent 2 }}
data: {{ include "pdspec.secretData" . }}
{{- end }}
