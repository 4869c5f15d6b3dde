{{/* A Kubernetes quantity as a whole number. Takes (list value quantity). */}}
{{- define "pdspec.bytes" -}}
{{- $text := last . | toString }}
{{- $number := regexFind "^[0-9]*\\.?[0-9]+([eE][+-]?[0-9]+)?" $text }}
{{- $units := dict "" 1 "k" 1e3 "M" 1e6 "G" 1e9 "T" 1e12 "Ki" 1024 "Mi" 1048576 "Gi" 1073741824 "Ti" 1099511627776 }}
{{- $unit := get $units (trimPrefix $number $text) }}
{{- if not (and $number $unit) }}
{{- fail (printf "%s is %q, which is not a size such as 64Gi" (first .) $text) }}
{{- end }}
{{- mulf (float64 $number) $unit | ceil | int64 }}
{{- end }}

{{/* A worker's resources, as JSON: its role's, with its devices and the memory of its cache tiers. Takes (list $ role). */}}
{{- define "pdspec.workerResources" -}}
{{- $values := (first .).Values }}
{{- $role := last . }}
{{- $own := index $values $role }}
{{- $devices := dict }}
{{- if $own.gpus }}{{ $_ := set $devices $values.workers.gpuResource $own.gpus }}{{ end }}
{{- if and $values.rdma.enabled $values.rdma.resource }}{{ $_ := set $devices $values.rdma.resource $values.rdma.count }}{{ end }}
{{- $resources := merge ($own.resources | default dict | deepCopy) (dict "limits" $devices) }}

{{- /* In GB. A worker's pods share out its host tier, and a folder in memory is each pod's own. */}}
{{- $tiers := $values.hicache | default dict }}
{{- $host := 0 }}
{{- $folder := eq ((($tiers.volume).emptyDir).medium | toString) "Memory" | ternary $tiers.size 0 }}
{{- if and $own.gpus $tiers.size }}
{{- if dig "reserveMemory" true $tiers }}
{{- $host = divf $tiers.size ($own.nodes | default 1) }}
{{- else if not ($resources.limits).memory }}
{{- fail (printf "hicache.reserveMemory=false needs %s.resources.limits.memory, or the host tier would size itself by the node's memory" $role) }}
{{- end }}
{{- end }}
{{- if or $host $folder }}
{{- /* A worker gives its host tier at most four fifths of the room under its limit. */}}
{{- $gigabytes := dict "requests" (addf $folder $host) "limits" (addf $folder (mulf $host 1.25)) }}
{{- /* With a limit and no request, Kubernetes requests the limit. With neither, the tiers alone are requested. */}}
{{- if not (or ($resources.requests).memory ($resources.limits).memory) }}
{{- $_ := set $resources "requests" (merge (dict "memory" "0") ($resources.requests | default dict)) }}
{{- end }}
{{- range $kind := list "requests" "limits" }}
{{- $amounts := get $resources $kind | default dict }}
{{- with $amounts.memory }}
{{- $bytes := include "pdspec.bytes" (list (printf "%s.resources.%s.memory" $role $kind) .) | float64 }}
{{- $mebibytes := divf (addf $bytes (mulf (get $gigabytes $kind) 1e9)) 1048576 | ceil | int64 }}
{{- $_ := set $amounts "memory" (printf "%dMi" $mebibytes) }}
{{- end }}
{{- end }}
{{- end }}
{{- toJson $resources }}
{{- end }}
