{{- if not .Values.secrets.existing }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "pdspec.name" .)).data | default dict }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "pdspec.metadata" (list $ "") | nindent 2 }}
data:
  {{- range $key, $given := dict "api-key" .Values.secrets.apiKey "cluster-token" .Values.secrets.clusterToken }}
  {{ $key }}: {{ $given | b64enc | default (get $kept $key) | default (randAlphaNum 32 | b64enc) | quote }}
  {{- end }}
  {{- with .Values.secrets.hubToken | b64enc | default (get $kept "hub-token") }}
  hub-token: {{ quote . }}
  {{- end }}
{{- end }}
