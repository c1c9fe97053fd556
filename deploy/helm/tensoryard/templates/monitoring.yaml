{{- $prefix := include "tensoryard.prefix" . }}
{{- $labels := merge (include "tensoryard.labels" . | fromYaml) .Values.monitoring.labels }}
{{- if .Values.monitoring.podMonitors }}
{{- range include "tensoryard.services" . | fromYaml }}
---
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ .name }}
  namespace: {{ quote $.Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml .selector | nindent 6 }}
  podMetricsEndpoints:
    - port: metrics
      interval: {{ $.Values.monitoring.interval }}
      {{- if and (eq .component "agent") $.Values.auth.enabled }}
      # Without a token, the agent leaves out the series that name workloads.
      authorization:
        credentials: {name: {{ quote .tokenSecret }}, key: metrics-token}
      {{- end }}
      relabelings:
        # The dashboard and the alerts go by this name.
        - {action: replace, targetLabel: job, replacement: tensoryard-{{ .component }}}
        - action: replace
          targetLabel: instance
          sourceLabels: [__meta_kubernetes_pod_{{ eq .component "agent" | ternary "node_name" "name" }}]
{{- end }}
{{- end }}
{{- if .Values.monitoring.alerts }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $prefix }}
  namespace: {{ quote .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
spec:
  {{- .Files.Get "files/alerts.yaml" | nindent 2 }}
{{- end }}
{{- if .Values.monitoring.dashboard }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $prefix }}-dashboard
  namespace: {{ quote .Release.Namespace }}
  labels:
    {{- include "tensoryard.labels" . | nindent 4 }}
    grafana_dashboard: "1"
data:
  tensoryard.json: {{ .Files.Get "files/dashboard.json" | quote }}
{{- end }}
