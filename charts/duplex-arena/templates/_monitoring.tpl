{{- define "duplex-arena.metricsSecret" -}}
{{ .Values.monitoring.tokenSecret | default (printf "%s-metrics" (include "duplex-arena.fullname" .)) }}
{{- end }}

{{/* Render the monitoring environment variables of the API and worker containers. */}}
{{- define "duplex-arena.monitoringEnv" -}}
- name: ARENA_METRICS_TOKEN
  valueFrom:
    secretKeyRef:
      name: {{ include "duplex-arena.metricsSecret" . }}
      key: token
{{- with .Values.monitoring.prometheusUrl }}
- name: ARENA_PROMETHEUS_URL
  value: {{ . | quote }}
{{- end }}
{{- end }}
