{{/* Refuses a user's label or annotation that is the chart's or a controller's. Takes (list value kind given reserved). */}}
{{- define "pdspec.checkKeys" -}}
{{- range $key, $_ := index . 2 }}
{{- if has $key (last $) }}
{{- fail (printf "%s has the %s %q, which the chart already uses" (first $) (index $ 1) $key) }}
{{- end }}
{{- if and (eq (index $ 1) "label") (regexMatch "^(pod-template-hash$|leaderworkerset\\.sigs\\.k8s\\.io/)" $key) }}
{{- fail (printf "%s has the label %q, which the pods' controller already uses" (first $) $key) }}
{{- end }}
{{- end }}
{{- end }}

{{/* Refuses additions to a pod that collide with the chart's part or with each other. Takes (list $ sections part selector). */}}
{{- define "pdspec.checkAdditions" -}}
{{- $values := (first .).Values }}
{{- $sections := index . 1 }}
{{- $part := index . 2 }}
{{- $labels := keys (last .) }}
{{- $annotations := append (keys ($part.annotations | default dict)) "pdspec/secret-checksum" }}
{{- include "pdspec.checkKeys" (list "podLabels" "label" $values.podLabels $labels) }}
{{- include "pdspec.checkKeys" (list "podAnnotations" "annotation" $values.podAnnotations $annotations) }}

{{- $containers := dict $part.container.name "the chart" }}
{{- $volumes := dict }}
{{- range $part.volumes }}{{ $_ := set $volumes .name "the chart" }}{{ end }}
{{- $paths := dict }}
{{- range $part.container.volumeMounts }}{{ $_ := set $paths .mountPath "the chart" }}{{ end }}
{{- $ports := dict "http" "the chart" ((first $part.container.ports).containerPort | toString) "the chart" }}
{{- $variables := list }}
{{- range $part.container.env }}{{ $variables = append $variables .name }}{{ end }}
{{- if gt (index $values (last $sections) "nodes" | default 1 | int) 1 }}
{{- $variables = concat $variables (list "LWS_LEADER_ADDRESS" "LWS_WORKER_INDEX" "LWS_GROUP_SIZE") }}
{{- $_ := set $ports (include "pdspec.joinPort" (first .)) "the chart" }}
{{- end }}
{{- if not $values.secrets.hubToken }}
{{- /* The chart's own is optional, so this token may come from a Secret of the user's. */}}
{{- $variables = without $variables "HF_TOKEN" }}
{{- end }}

{{- $mounts := list }}
{{- range $name := $sections }}
{{- $section := index $values $name }}
{{- include "pdspec.checkKeys" (list (print $name ".podLabels") "label" $section.podLabels $labels) }}
{{- include "pdspec.checkKeys" (list (print $name ".podAnnotations") "annotation" $section.podAnnotations $annotations) }}
{{- range $section.env }}
{{- /* workers.env is a released value, and has always taken the place of the chart's own. */}}
{{- if and (has .name $variables) (or (ne $name "workers") (hasPrefix "LWS_" .name)) }}
{{- $hint := regexMatch "^(PDSPEC|HF)_" .name | ternary "; it comes from the values under secrets" "" }}
{{- fail (printf "%s.env has the variable %q, which the chart already uses%s" $name .name $hint) }}
{{- end }}
{{- end }}
{{- range $section.volumes }}
{{- include "pdspec.take" (list $volumes "volume" .name (print $name ".volumes")) }}
{{- end }}
{{- range $section.volumeMounts }}
{{- include "pdspec.take" (list $paths "path" (clean .mountPath) (print $name ".volumeMounts")) }}
{{- $mounts = append $mounts (list (print $name ".volumeMounts") .name) }}
{{- end }}
{{- range $key := list "initContainers" "sidecars" }}
{{- $value := print $name "." $key }}
{{- range $container := index $section $key }}
{{- include "pdspec.take" (list $containers "container" .name $value) }}
{{- range .volumeMounts }}{{ $mounts = append $mounts (list $value .name) }}{{ end }}
{{- if or (eq $key "sidecars") .restartPolicy }}
{{- range $port := .ports }}
{{- with .name }}{{ include "pdspec.take" (list $ports "port" . $value) }}{{ end }}
{{- if eq (.protocol | default "TCP") "TCP" }}{{ include "pdspec.take" (list $ports "port" .containerPort $value) }}{{ end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
{{- end }}

{{- range $mounts }}
{{- if not (hasKey $volumes (last .)) }}
{{- fail (printf "%s mounts the volume %q, which %s pods do not have" (first .) (last .) (last $sections)) }}
{{- end }}
{{- end }}
{{- end }}
