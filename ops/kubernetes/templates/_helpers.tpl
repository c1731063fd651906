{{/* Short enough for the suffixes, and for the revision label of a StatefulSet's pods. */}}
{{- define "appliance.name" -}}
{{- $name := ternary .Release.Name (printf "%s-appliance" .Release.Name) (contains "appliance" .Release.Name) -}}
{{- $name | trunc 40 | trimSuffix "-" -}}
{{- end }}

{{- define "appliance.secret" -}}
{{- .Values.secretName | default (include "appliance.name" .) -}}
{{- end }}

{{- define "appliance.labels" -}}
app.kubernetes.io/name: appliance
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* The pods that answer requests. */}}
{{- define "appliance.servers" -}}
{{ include "appliance.labels" . }}
app.kubernetes.io/component: node-0
{{- end }}

{{- define "appliance.claim" -}}
{{- with .className -}}
storageClassName: {{ . | quote }}
{{ end -}}
resources:
  requests: { storage: {{ .size | quote }} }
{{- end }}

{{/* As flags and not as variables, since a misspelt flag ends the start. */}}
{{- define "appliance.flags" -}}
{{- $flags := deepCopy .Values.flags }}
{{- $fixed := list "host" "port" "admin-host" "admin-port" "grpc-port" "data-dir" "shared-dir" "drain-timeout" "nnodes" "node-rank" "dist-init-addr" "database-url" "api-key" "admin-api-key" "metrics-api-key" "oidc-client-secret" }}
{{- $ranks := mul (max .Values.gpus 1) .Values.nodes }}
{{- $isDivided := false }}
{{- range $name, $_ := $flags }}
  {{- $name = replace "_" "-" $name }}
  {{- if has (trimSuffix "-file" $name) $fixed }}
    {{- fail (printf "flags.%s is set by the chart, from its other values or its Secret: remove it" $name) }}
  {{- end }}
  {{- $isDivided = or $isDivided (regexMatch "^([tpd]p(-size)?|(tensor|pipeline|data)-parallel-size)$" $name) }}
{{- end }}
{{- if and (gt $ranks 1) (not $isDivided) }}
  {{- $_ := set $flags "tp-size" $ranks }}
{{- end }}
{{- range $name, $given := $flags }}
  {{- range $value := kindIs "slice" $given | ternary $given (list $given) }}
    {{- if not (kindIs "invalid" $value) }}
- {{ printf "--%s=%s" $name (kindIs "string" $value | ternary $value (toJson $value)) | quote }}
    {{- end }}
  {{- end }}
{{- end }}
{{- end }}
