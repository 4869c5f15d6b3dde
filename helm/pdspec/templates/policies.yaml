{{- if .Values.disruptionBudgets }}
{{- range list "balancer" "prefill" "decode" }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "pdspec.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels:
      {{- include "pdspec.selector" (list $ .) | nindent 6 }}
{{- end }}
{{- end }}
{{- if .Values.networkPolicy.enabled }}
---
# gRPC and KV use ports chosen at start, so a worker takes any port from its own release, and none from elsewhere.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "pdspec.metadata" (list $ "workers") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "pdspec.selector" (list $ "") | nindent 6 }}
    matchExpressions:
      - {key: app.kubernetes.io/component, operator: In, values: [prefill, decode]}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels:
              {{- include "pdspec.selector" (list $ "") | nindent 14 }}
    {{- with .Values.networkPolicy.monitoring }}
    - from: {{ toJson . }}
      ports: [{port: http}]
    {{- end }}
{{- end }}
