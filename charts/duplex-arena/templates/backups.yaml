{{- if .Values.backup.claim }}
{{- range $command := list "backup" "restore" }}
---
apiVersion: batch/v1
kind: CronJob
metadata: {{- include "duplex-arena.metadata" (list $ $command $.Release.Namespace) | nindent 2 }}
spec:
  schedule: {{ $.Values.backup.schedule | quote }}
  concurrencyPolicy: Forbid
  # The restore CronJob is always suspended. Start it manually with `kubectl create job --from`.
  suspend: {{ or (eq $command "restore") (not $.Values.worker.enabled) }}
  jobTemplate:
    spec: {{- include "duplex-arena.adminJob" (list $ $command) | nindent 6 }}
      {{- if eq $command "backup" }}
      # Without a deadline, a hung backup would block all later backups. The next backup resumes
      # an interrupted one.
      activeDeadlineSeconds: 82800
      {{- end }}
{{- end }}
{{- end }}
