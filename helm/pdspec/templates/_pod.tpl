{{/*
A pod template: the chart's own part, with what the user adds. Takes (list $ component part).
The part is YAML, with one `container`, and perhaps `volumes` and `annotations`.
A worker's additions come from `workers` and then from its role. Lists add up, and otherwise the role wins.
*/}}
{{- define "pdspec.pod" -}}
{{- $root := index . 0 }}
{{- $component := index . 1 }}
{{- $part := index . 2 | fromYaml }}
{{- with $part.Error }}{{ fail (printf "a value has made the %s pod's YAML invalid: %s" $component .) }}{{ end }}
{{- $values := $root.Values }}
{{- $own := index $values $component }}
{{- $sections := eq $component "balancer" | ternary (list "balancer") (list "workers" $component) }}
{{- $selector := include "pdspec.selector" (list $root $component) | fromYaml }}
{{- include "pdspec.checkAdditions" (list $root $sections $part $selector) }}

{{- $added := dict }}
{{- range $key := list "env" "envFrom" "volumes" "volumeMounts" "initContainers" "sidecars" "topologySpreadConstraints" }}
{{- $items := list }}
{{- range $sections }}{{ $items = concat $items (index $values . $key | default list | deepCopy) }}{{ end }}
{{- $_ := set $added $key $items }}
{{- end }}

{{- $labels := mergeOverwrite (dict) ($values.commonLabels | default dict) ($values.podLabels | default dict) $selector }}
{{- $annotations := mergeOverwrite (dict) ($values.podAnnotations | default dict) ($part.annotations | default dict) }}
{{- $names := dict "serviceAccountName" (include "pdspec.serviceAccount" $root) }}
{{- range $sections }}
{{- $section := index $values . }}
{{- $labels = mergeOverwrite $labels ($section.podLabels | default dict) }}
{{- $annotations = mergeOverwrite $annotations ($section.podAnnotations | default dict) }}
{{- range $key, $name := pick $section "serviceAccountName" "priorityClassName" "runtimeClassName" }}
{{- if $name }}{{ $_ := set $names $key $name }}{{ end }}
{{- end }}
{{- end }}

{{- /* A variable that is given again keeps its place, since $(NAME) reads only earlier ones. */}}
{{- $container := $part.container }}
{{- $order := list }}
{{- $variables := dict }}
{{- range concat $container.env $added.env }}
{{- $order = append $order .name }}
{{- $_ := set $variables .name . }}
{{- end }}
{{- $env := list }}
{{- range uniq $order }}{{ $env = append $env (get $variables .) }}{{ end }}
{{- $_ := set $container "env" $env }}
{{- with $added.envFrom }}{{ $_ := set $container "envFrom" . }}{{ end }}
{{- with $added.volumeMounts }}{{ $_ := set $container "volumeMounts" (concat ($container.volumeMounts | default list) .) }}{{ end }}

{{- if not $values.secrets.existing }}
{{- $_ := set $annotations "pdspec/secret-checksum" (include "pdspec.secretChecksum" (list $root $container)) }}
{{- end }}
{{- range concat (list $container) $added.initContainers $added.sidecars }}
{{- if not .image }}
{{- $_ := merge . (dict "image" (include "pdspec.image" $root) "imagePullPolicy" $values.image.pullPolicy) }}
{{- end }}
{{- end }}
{{- range $added.topologySpreadConstraints }}
{{- if not (hasKey . "labelSelector") }}{{ $_ := set . "labelSelector" (dict "matchLabels" $selector) }}{{ end }}
{{- end -}}

metadata:
  labels:
    {{- toYaml $labels | nindent 4 }}
  {{- with $annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  automountServiceAccountToken: {{ ($values.serviceAccount).automountToken | default false }}
  enableServiceLinks: false
  terminationGracePeriodSeconds: {{ add $values.drainSeconds 20 }}
  securityContext: {{ toJson $values.podSecurityContext }}
  imagePullSecrets: {{ toJson $values.image.pullSecrets }}
  nodeSelector: {{ toJson $own.nodeSelector }}
  tolerations: {{ toJson $own.tolerations }}
  affinity: {{ toJson $own.affinity }}
  {{- range $key, $name := $names }}
  {{- if $name }}
  {{ $key }}: {{ quote $name }}
  {{- end }}
  {{- end }}
  {{- with $names.serviceAccountName }}
  {{- /* The API server copies the name to this old field, which would bring it back after an upgrade that unsets it. */}}
  serviceAccount: {{ quote . }}
  {{- end }}
  {{- with $added.topologySpreadConstraints }}
  topologySpreadConstraints:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  {{- with $added.initContainers }}
  initContainers:
    {{- toYaml . | nindent 4 }}
  {{- end }}
  containers:
    {{- concat (list $container) $added.sidecars | toYaml | nindent 4 }}
  {{- with concat ($part.volumes | default list) $added.volumes }}
  volumes:
    {{- toYaml . | nindent 4 }}
  {{- end }}
{{- end }}
