{{- $name := include "duplex-arena.fullname" . }}
{{- $labels := include "duplex-arena.labels" . | fromYaml }}
{{- $secret := include "duplex-arena.metricsSecret" . }}
{{- if not .Values.monitoring.tokenSecret }}
{{- /* The token is preserved across upgrades, because running pods would reject a new token from Prometheus. */}}
{{- $existingToken := lookup "v1" "Secret" .Release.Namespace $secret | dig "data" "token" "" }}
apiVersion: v1
kind: Secret
metadata:
  name: {{ $secret }}
  namespace: {{ .Release.Namespace }}
  labels: {{- toYaml $labels | nindent 4 }}
data:
  token: {{ $existingToken | default (randAlphaNum 48 | b64enc) | quote }}
{{- end }}
{{- with .Values.monitoring.serviceMonitor }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec:
  selector:
    matchLabels: {{- pick $labels "app.kubernetes.io/name" "app.kubernetes.io/instance" | toYaml | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      interval: {{ .interval }}
      authorization:
        credentials:
          name: {{ $secret }}
          key: token
      # The alert rules and the dashboard distinguish installations only by the `job` label.
      relabelings:
        - action: replace
          targetLabel: job
          replacement: {{ $.Release.Namespace }}/{{ $name }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.rules }}
{{- if .enabled }}
---
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ $name }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
spec: {{- $.Files.Get "monitoring/alerts.yaml" | nindent 2 }}
{{- end }}
{{- end }}
{{- with .Values.monitoring.dashboard }}
{{- if .enabled }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ $name }}-dashboard
  namespace: {{ $.Release.Namespace }}
  labels: {{- merge (dict) .labels $labels | toYaml | nindent 4 }}
data:
  duplex-arena.json: {{ $.Files.Get "monitoring/dashboard.json" | quote }}
{{- end }}
{{- end }}
