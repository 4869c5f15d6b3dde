apiVersion: v1
kind: Pod
metadata:
  {{- include "pdspec.metadata" (list $ "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
    helm.sh/hook-delete-policy: before-hook-creation
spec:
  restartPolicy: Never
  automountServiceAccountToken: false
  securityContext: {{ toJson .Values.podSecurityContext }}
  imagePullSecrets: {{ toJson .Values.image.pullSecrets }}
  nodeSelector: {{ toJson .Values.balancer.nodeSelector }}
  tolerations: {{ toJson .Values.balancer.tolerations }}
  {{- with .Values.balancer.serviceAccountName | default (include "pdspec.serviceAccount" .) }}
  serviceAccountName: {{ quote . }}
  {{- end }}
  containers:
    - name: test
      image: {{ include "pdspec.image" . | quote }}
      command: [pdspec, bench]
      args:
        - --url=http://{{ include "pdspec.name" . }}.{{ .Release.Namespace }}.svc:{{ .Values.service.port }}
        - --num-prompts=2
        - --prompt-words=16
        - --max-tokens=8
      env:
        {{- include "pdspec.secretEnv" (list $ "PDSPEC_API_KEY" "api-key" true) | nindent 8 }}
      securityContext:
        allowPrivilegeEscalation: false
        capabilities: {drop: [ALL]}
