{{/*
An upgrade with --reuse-values has none of the defaults that are newer than the release.
So a template must take a new value that is absent for its default, as with monitoring.metrics.
*/}}

{{- define "dpojob.labels" -}}
app.kubernetes.io/name: dpojob
app.kubernetes.io/instance: {{ .Release.Name | quote }}
{{- end }}

{{/* Empty unless the metrics, or something that needs them, are asked for. */}}
{{- define "dpojob.servesMetrics" -}}
{{- with .Values.monitoring }}{{ if or .metrics .serviceMonitor .alerts .dashboard }}true{{ end }}{{ end }}
{{- end }}
