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
    {{- include "pdspec.pod" (list $ "balancer") | nindent 4 }}
      containers:
        - name: balancer
          image: {{ include "pdspec.image" . }}
          imagePullPolicy: {{ .Values.image.pullPolicy }}
          command: [pdspec, lb]
          args:
            - {{ printf "--host=%s" .Values.balancer.host | quote }}
            - --port={{ .Values.balancer.port }}
            {{- range list "prefill" "decode" }}
            - --{{ . }}=http://{{ include "pdspec.name" $ }}-{{ . }}.{{ $.Release.Namespace }}.svc:{{ $.Values.workers.port }}
            {{- end }}
            - --drain-timeout={{ .Values.drainSeconds }}
            - --log-format=json
            {{- range .Values.balancer.args }}
            - {{ quote . }}
            {{- end }}
          env:
            {{- include "pdspec.secretEnv" (list $ "PDSPEC_CLUSTER_TOKEN" "cluster-token" false) | nindent 12 }}
            {{- include "pdspec.secretEnv" (list $ "PDSPEC_API_KEY" "api-key" true) | nindent 12 }}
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
---
apiVersion: v1
kind: Service
metadata:
  {{- include "pdspec.metadata" (list $ "") | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "pdspec.selector" (list $ "balancer") | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
