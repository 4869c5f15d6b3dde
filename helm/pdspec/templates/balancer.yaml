apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "pdspec.metadata" (list $ "balancer") | nindent 2 }}
spec:
  replicas: {{ .Values.balancer.replicas }}
  progressDeadlineSeconds: {{ add .Values.workers.startupSeconds .Values.drainSeconds 120 }}
  strategy:
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "pdspec.selector" (list $ "balancer") | nindent 6 }}
  template:
    {{- include "pdspec.pod" (list $ "balancer" (include "pdspec.balancer" $)) | nindent 4 }}
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pdspec.metadata" (list $ "") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations: {{ toJson . }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "pdspec.selector" (list $ "balancer") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
