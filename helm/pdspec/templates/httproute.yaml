{{- if (.Values.httpRoute).enabled }}
{{- $route := .Values.httpRoute }}
{{- if not $route.parentRefs }}
{{- fail "httpRoute.enabled needs httpRoute.parentRefs, to name a Gateway" }}
{{- end }}
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "pdspec.metadata" (list $ "") | nindent 2 }}
  {{- with $route.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  parentRefs: {{ toJson $route.parentRefs }}
  {{- with $route.hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches:
        - path: {type: PathPrefix, value: /}
      backendRefs:
        - {name: {{ include "pdspec.name" . }}, port: {{ .Values.service.port }}}
      {{- with dig "timeout" "0s" $route }}
      timeouts: {request: {{ quote . }}}
      {{- end }}
{{- end }}
