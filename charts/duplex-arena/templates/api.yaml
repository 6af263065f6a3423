{{- $name := include "duplex-arena.fullname" . }}
{{- $metadata := include "duplex-arena.metadata" (list . "api" .Release.Namespace) }}
{{- $selector := include "duplex-arena.selector" (list . "api") }}
{{- $privateNetworks := list "10.0.0.0/8" "100.64.0.0/10" "172.16.0.0/12" "192.168.0.0/16" "fc00::/7" }}
{{- $proxies := .Values.api.trustedProxies | default (ternary $privateNetworks (list "127.0.0.1") .Values.ingress.enabled) }}
# The API is exposed to the internet, so its ServiceAccount has no Kubernetes permissions.
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
automountServiceAccountToken: false
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata | nindent 2 }}
spec:
  replicas: {{ .Values.api.replicas }}
  strategy:
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
    spec:
      {{- include "duplex-arena.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-api
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels: {{- $selector | nindent 14 }}
      containers:
        - name: api
          {{- include "duplex-arena.container" . | nindent 10 }}
          args:
            - serve
            - --host=0.0.0.0
            - --no-worker
            # Many people can read a cluster's logs, so the API must not print an organiser token.
            - --no-new-organiser
            - --max-upload-gb={{ .Values.api.maxUploadGb }}
            - --requests-per-minute={{ int .Values.api.requestsPerMinute }}
          envFrom:
            {{- include "duplex-arena.envFrom" . | nindent 12 }}
          env:
            - {name: FORWARDED_ALLOW_IPS, value: {{ join "," $proxies | quote }}}
            {{- include "duplex-arena.monitoringEnv" . | nindent 12 }}
            {{- include "duplex-arena.env" . | nindent 12 }}
          ports:
            - {name: http, containerPort: 8080}
          startupProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 1
            timeoutSeconds: 5
            failureThreshold: 600
          readinessProbe:
            httpGet: {path: /healthz, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # This probe does not use /healthz, because restarting the pod cannot fix a database outage.
          livenessProbe:
            httpGet: {path: /livez, port: http}
            timeoutSeconds: 10
            failureThreshold: 6
          lifecycle:
            # Proxies keep routing requests to a pod for a short time after its termination starts.
            preStop:
              exec: {command: [sleep, "5"]}
          resources: {{ toJson .Values.api.resources }}
          volumeMounts: {{- include "duplex-arena.volumeMounts" . | nindent 12 }}
      volumes: {{- include "duplex-arena.volumes" (list . 10) | nindent 8 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata: {{- $metadata | nindent 2 }}
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {{- $selector | nindent 6 }}
---
apiVersion: v1
kind: Service
metadata: {{- $metadata | nindent 2 }}
spec:
  type: {{ .Values.service.type }}
  selector: {{- $selector | nindent 4 }}
  ports:
    - {name: http, port: {{ .Values.service.port }}, targetPort: http}
{{- with .Values.ingress }}
{{- if .enabled }}
---
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata: {{- $metadata | nindent 2 }}
  annotations: {{ toJson .annotations }}
spec:
  {{- with .className }}
  ingressClassName: {{ . | quote }}
  {{- end }}
  # TLS is always enabled, because requests carry a token or a session cookie.
  tls:
    - hosts: [{{ .host | quote }}]
      {{- with .tlsSecret }}
      secretName: {{ . | quote }}
      {{- end }}
  rules:
    - host: {{ .host | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ $name }}-api
                port: {name: http}
{{- end }}
{{- end }}
