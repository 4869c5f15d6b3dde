{{- if .Values.disruptionBudgets }}
{{- /* Once workers change role, a pod of each label may be the only two that decode. So they share one budget. */}}
{{- range include "pdspec.autoBalance" . | empty | ternary (list "balancer" "prefill" "decode") (list "balancer" "workers") }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "pdspec.metadata" (list $ .) | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    {{- if eq . "workers" }}
    {{- include "pdspec.everyWorker" $ | nindent 4 }}
    {{- else }}
    matchLabels:
      {{- include "pdspec.selector" (list $ .) | nindent 6 }}
    {{- end }}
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
    {{- include "pdspec.everyWorker" $ | nindent 4 }}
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
