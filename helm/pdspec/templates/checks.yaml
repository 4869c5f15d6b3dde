{{- /* Refuses values that the schema allows one by one, but that cannot work together. It makes no object. */}}
{{- $values := .Values }}

{{- if and (regexMatch "EAGLE3|DFLASH|DSPARK|STANDALONE" (toString $values.drafter.algorithm)) (not $values.drafter.path) }}
{{- fail (printf "drafter.algorithm %s needs drafter.path" $values.drafter.algorithm) }}
{{- end }}

{{- if and $values.image.digest (contains "@" $values.image.repository) }}
{{- fail "image.repository already has a digest, so leave out that or image.digest" }}
{{- end }}

{{- $labels := list }}
{{- range list "name" "instance" "component" "version" "managed-by" }}
{{- $labels = append $labels (print "app.kubernetes.io/" .) }}
{{- end }}
{{- include "pdspec.checkKeys" (list "commonLabels" "label" $values.commonLabels $labels) }}
{{- include "pdspec.checkKeys" (list "serviceMonitor.labels" "label" $values.serviceMonitor.labels (without $labels "app.kubernetes.io/component")) }}

{{- if and ($values.serviceAccount).annotations (not $values.serviceAccount.create) }}
{{- fail "serviceAccount.annotations needs serviceAccount.create, as the chart does not change an account that exists" }}
{{- end }}

{{- if and $values.rdma.networks (not $values.rdma.enabled) }}
{{- fail "rdma.networks needs rdma.enabled" }}
{{- end }}

{{- range $role := list "prefill" "decode" }}
{{- if (index $values $role).autoscaling.enabled }}
{{- with include "pdspec.autoBalance" $ }}
{{- fail (printf "%s cannot go with %s.autoscaling.enabled: an autoscaler counts pods by the role that they started in, and would answer the same load again. Turn one of them off" . $role) }}
{{- end }}
{{- if and $values.balancer.volumeMounts (include "pdspec.findFlag" (list "config" $values.balancer.args)) }}
{{- fail (printf "--config in balancer.args cannot go with %s.autoscaling.enabled: the chart cannot see whether the file has auto-balance. Give its flags in balancer.args" $role) }}
{{- end }}
{{- end }}
{{- end }}

{{- $tiers := $values.hicache | default dict }}
{{- $folder := or $tiers.existingClaim $tiers.volume }}
{{- if and $tiers.existingClaim $tiers.volume }}
{{- fail "give hicache.existingClaim or hicache.volume, not both" }}
{{- end }}
{{- if and $folder (not $tiers.size) }}
{{- fail "a folder under hicache needs hicache.size, the GB that it may hold" }}
{{- end }}
{{- if $tiers.size }}
{{- if not (or $folder $values.prefill.gpus $values.decode.gpus) }}
{{- fail "on CPU the KV pool is already in host memory, so hicache.size needs hicache.existingClaim or hicache.volume" }}
{{- end }}
{{- $arguments := list }}
{{- range list $values.model $values.prefill $values.decode }}{{ $arguments = concat $arguments (.args | default list) }}{{ end }}
{{- with include "pdspec.findFlag" (list "hicache-size|hicache-storage-dir" $arguments) }}
{{- fail (printf "%s is among the workers' args, but the values under hicache set that flag" .) }}
{{- end }}
{{- with (($tiers.volume).emptyDir).sizeLimit }}
{{- if le (include "pdspec.bytes" (list "hicache.volume.emptyDir.sizeLimit" .) | float64) (mulf $tiers.size 1e9) }}
{{- fail (printf "hicache.volume.emptyDir.sizeLimit is %v, and must be over hicache.size, %v GB, or a full folder would evict the pod" . $tiers.size) }}
{{- end }}
{{- end }}
{{- end }}
