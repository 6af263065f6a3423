{{- define "duplex-arena.fullname" -}}
{{ .Release.Name | trunc 40 | trimSuffix "-" }}
{{- end }}

{{- define "duplex-arena.teamsNamespace" -}}
{{- $name := .Values.teams.namespace | default (printf "%s-teams" .Release.Namespace) }}
{{- if eq $name .Release.Namespace }}
{{- fail (printf "teams.namespace (%s) must differ from the release namespace, because teams' pods must not run in the namespace that contains the platform's Secrets." $name) }}
{{- end }}
{{- $name }}
{{- end }}

{{- define "duplex-arena.labels" -}}
app.kubernetes.io/name: duplex-arena
app.kubernetes.io/instance: {{ .Release.Name | quote }}
app.kubernetes.io/version: {{ .Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .Release.Service }}
{{- end }}

{{/* Render the selector labels. The argument is a list of the root context and the component name. */}}
{{- define "duplex-arena.selector" -}}
app.kubernetes.io/name: duplex-arena
app.kubernetes.io/instance: {{ (first .).Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{/* Render object metadata. The argument is a list of the root context, the component name and the namespace. */}}
{{- define "duplex-arena.metadata" -}}
name: {{ include "duplex-arena.fullname" (first .) }}-{{ index . 1 }}
namespace: {{ last . | quote }}
labels: {{- include "duplex-arena.labels" (first .) | nindent 2 }}
{{- end }}
