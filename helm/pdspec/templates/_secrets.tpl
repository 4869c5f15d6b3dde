{{- define "pdspec.secret" -}}
{{- .Values.secrets.existing | default (include "pdspec.name" .) -}}
{{- end }}

{{/* Takes (list $ variable key optional). */}}
{{- define "pdspec.secretEnv" -}}
- name: {{ index . 1 }}
  valueFrom:
    secretKeyRef: {name: {{ include "pdspec.secret" (first .) }}, key: {{ index . 2 }}, optional: {{ last . }}}
{{- end }}

{{/*
The data of the chart's own Secret, as JSON: what is given, or else kept, or else made up.
It is made once and left in the root context, which all templates share, so that they agree on what is random.
*/}}
{{- define "pdspec.secretData" -}}
{{- $secrets := .Values.secrets }}
{{- if not .secretData }}
{{- $kept := (lookup "v1" "Secret" .Release.Namespace (include "pdspec.name" .)).data | default dict }}
{{- $data := dict }}
{{- range $key, $given := dict "api-key" $secrets.apiKey "cluster-token" $secrets.clusterToken }}
{{- $_ := set $data $key ($given | default "" | b64enc | default (get $kept $key) | default (randAlphaNum 32 | b64enc)) }}
{{- end }}
{{- with $secrets.hubToken | default "" | b64enc | default (get $kept "hub-token") }}
{{- $_ := set $data "hub-token" . }}
{{- end }}

{{- $salt := get $kept "salt" }}
{{- if not $salt }}
{{- /* Even an empty list shows that there is a cluster, in which a random salt can be kept. */}}
{{- if or $kept (not $secrets.clusterToken) (lookup "v1" "Secret" .Release.Namespace "") }}
{{- $salt = randAlphaNum 32 | b64enc }}
{{- else }}
{{- /* A tool that only renders must get the same each time, or it would roll the pods at every sync. This is scrypt. */}}
{{- $salt = derivePassword 1 "maximum" $secrets.clusterToken .Release.Namespace .Release.Name | b64enc }}
{{- end }}
{{- end }}
{{- $_ := set $data "salt" $salt }}
{{- $_ := set . "secretData" $data }}
{{- end }}
{{- toJson .secretData }}
{{- end }}

{{/*
Changes with the keys that a container reads, so that only their readers roll. Takes (list $ container).
More people may read a pod than a Secret, and without the salt they cannot test a token against it.
*/}}
{{- define "pdspec.secretChecksum" -}}
{{- $root := first . }}
{{- $data := include "pdspec.secretData" $root | fromJson }}
{{- $read := pick $data "salt" }}
{{- range $variable := (last .).env }}
{{- $source := dig "valueFrom" "secretKeyRef" dict $variable }}
{{- if eq (toString $source.name) (include "pdspec.secret" $root) }}
{{- $_ := set $read $source.key (get $data $source.key) }}
{{- end }}
{{- end }}
{{- toJson $read | sha256sum }}
{{- end }}
