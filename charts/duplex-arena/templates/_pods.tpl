{{/* Render the spec fields common to all platform pods. They satisfy the `restricted` Pod Security Standard. */}}
{{- define "duplex-arena.pod" -}}
# With service links enabled, a Service named arena would set the variable ARENA_PORT.
enableServiceLinks: false
securityContext:
  runAsNonRoot: true
  # This is the group ID of the image's user, which needs write access to persistent volumes.
  fsGroup: 10001
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
{{- with .Values.imagePullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ . | quote }}
  {{- end }}
{{- end }}
nodeSelector: {{ toJson .Values.nodeSelector }}
tolerations: {{ toJson .Values.tolerations }}
{{- end }}

{{- define "duplex-arena.container" -}}
image: {{ required "Set image to the server's image, built from dockerfiles/server." .Values.image | quote }}
securityContext:
  allowPrivilegeEscalation: false
  readOnlyRootFilesystem: true
  capabilities: {drop: [ALL]}
terminationMessagePolicy: FallbackToLogsOnError
{{- end }}

{{- define "duplex-arena.envFrom" -}}
- secretRef: {name: {{ required "Set secret to the name of a Secret that contains ARENA_DATABASE_URL." .Values.secret | quote }}}
{{- end }}

{{- define "duplex-arena.env" -}}
- {name: ARENA_STORAGE, value: {{ required "Set storage.url to s3://BUCKET/PREFIX." .Values.storage.url | quote }}}
- {name: ARENA_REGISTRY, value: {{ required "Set registry.address to the HOST/PREFIX under which teams' images are stored." .Values.registry.address | quote }}}
- {name: ARENA_CACHE_GB, value: {{ .Values.storage.cacheGb | quote }}}
- {name: AWS_REGION, value: {{ .Values.storage.region | quote }}}
{{- with .Values.storage.endpoint }}
- {name: AWS_ENDPOINT_URL, value: {{ . | quote }}}
{{- end }}
- {name: DOCKER_CONFIG, value: /etc/registry}
{{- range .Values.env }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{- define "duplex-arena.volumeMounts" -}}
- {name: data, mountPath: /data}
- {name: tmp, mountPath: /tmp}
{{- if .Values.registry.secret }}
- {name: registry, mountPath: /etc/registry, readOnly: true}
{{- end }}
{{- range .Values.volumeMounts }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Render the pod volumes. The argument is a list of the root context and the scratch space in GB.
The /data volume contains only the scratch space and the dataset cache. */}}
{{- define "duplex-arena.volumes" -}}
- name: data
  emptyDir: {sizeLimit: {{ add (first .).Values.storage.cacheGb (last .) }}G}
- name: tmp
  emptyDir: {sizeLimit: 1G}
{{- with (first .).Values.registry.secret }}
- name: registry
  secret:
    secretName: {{ . | quote }}
    items: [{key: .dockerconfigjson, path: config.json}]
{{- end }}
{{- range (first .).Values.volumes }}
- {{ toJson . }}
{{- end }}
{{- end }}

{{/* Render the spec of a Job that runs `arena admin`. The argument is a list of the root context and the subcommand. */}}
{{- define "duplex-arena.adminJob" -}}
{{- $root := first . }}
{{- $usesBackup := ne (last .) "migrate" -}}
backoffLimit: 0
template:
  metadata:
    labels: {{- include "duplex-arena.selector" . | nindent 6 }}
  spec:
    {{- include "duplex-arena.pod" $root | nindent 4 }}
    serviceAccountName: {{ include "duplex-arena.fullname" $root }}-api
    restartPolicy: Never
    containers:
      - name: {{ last . }}
        {{- include "duplex-arena.container" $root | nindent 8 }}
        args: [admin, {{ last . }}{{ if $usesBackup }}, /backup/arena{{ end }}]
        envFrom: {{- include "duplex-arena.envFrom" $root | nindent 10 }}
        env: {{- include "duplex-arena.env" $root | nindent 10 }}
        resources: {{ toJson $root.Values.api.resources }}
        volumeMounts:
          {{- include "duplex-arena.volumeMounts" $root | nindent 10 }}
          {{- if $usesBackup }}
          - {name: backup, mountPath: /backup}
          {{- end }}
    volumes:
      {{- include "duplex-arena.volumes" (list $root 10) | nindent 6 }}
      {{- if $usesBackup }}
      - name: backup
        persistentVolumeClaim: {claimName: {{ $root.Values.backup.claim | quote }}}
      {{- end }}
{{- end }}
