{{- $monitoring := .Values.monitoring }}
{{- $labels := merge (include "dpojob.labels" . | fromYaml) ($monitoring.labels | default dict) }}
{{- range $value, $kind := dict "serviceMonitor" "ServiceMonitor" "alerts" "PrometheusRule" }}
{{- if and (get $monitoring $value) (not ($.Capabilities.APIVersions.Has (printf "monitoring.coreos.com/v1/%s" $kind))) }}
{{- fail (printf "monitoring.%s needs the Prometheus Operator's CRDs. Install them, or give helm template --api-versions=monitoring.coreos.com/v1/%s." $value $kind) }}
{{- end }}
{{- end }}
{{- if include "dpojob.servesMetrics" . }}
# It has no rights. Kubernetes makes a token for it, so the chart needs no random value and renders the same each time.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: dpojob-metrics
  namespace: {{ .Release.Namespace }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: Secret
type: kubernetes.io/service-account-token
metadata:
  name: dpojob-metrics-token
  namespace: {{ .Release.Namespace }}
  annotations:
    kubernetes.io/service-account.name: dpojob-metrics
---
apiVersion: v1
kind: Service
metadata:
  # Not from the release, whose name may be no Service's. A cluster has one release.
  name: dpojob-metrics
  namespace: {{ .Release.Namespace }}
  labels: {{- include "dpojob.labels" . | nindent 4 }}
spec:
  clusterIP: None
  selector: {{- include "dpojob.labels" . | nindent 4 }}
  ports:
    - {name: metrics, port: 9090}
{{- end }}
{{- if $monitoring.serviceMonitor }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec:
  selector:
    matchLabels: {{- include "dpojob.labels" . | nindent 6 }}
  endpoints:
    - port: metrics
      # Otherwise the operator's namespace would replace each job's.
      honorLabels: true
      authorization:
        credentials: {name: dpojob-metrics-token, key: token}
{{- end }}
{{- if $monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ .Release.Name }}-operator
  namespace: {{ .Release.Namespace }}
  labels: {{ toJson $labels }}
spec: {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if $monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ .Release.Name }}-dashboard
  namespace: {{ .Release.Namespace }}
  labels: {{ merge (dict) $labels (dict "grafana_dashboard" "1") | toJson }}
data:
  dpojob.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
