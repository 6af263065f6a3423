{{- $namespace := include "duplex-arena.teamsNamespace" . }}
{{- if .Values.teams.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ $namespace | quote }}
  labels:
    {{- include "duplex-arena.labels" . | nindent 4 }}
    pod-security.kubernetes.io/enforce: restricted
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "duplex-arena.metadata" (list . "deny-all" $namespace) | nindent 2 }}
  annotations:
    # Helm does not manage agent pods, so any that remain after an uninstall must stay isolated.
    helm.sh/resource-policy: keep
spec:
  podSelector: {}
  policyTypes: [Ingress, Egress]
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "duplex-arena.metadata" (list . "agent" $namespace) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {duplex-arena/role: agent}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {duplex-arena/role: simulator}
      ports: [{protocol: TCP, port: 18790}]
---
# The worker has no NetworkPolicy of its own. The canary tries to connect to the worker, and that
# connection must be blocked by the deny-all policy alone.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata: {{- include "duplex-arena.metadata" (list . "simulator" $namespace) | nindent 2 }}
spec:
  podSelector:
    matchLabels: {duplex-arena/role: simulator}
  policyTypes: [Egress]
  egress:
    - to:
        - podSelector:
            matchLabels: {duplex-arena/role: agent}
      ports: [{protocol: TCP, port: 18790}]
    - to:
        - namespaceSelector:
            matchLabels: {kubernetes.io/metadata.name: {{ .Release.Namespace | quote }}}
          podSelector:
            matchLabels: {{- include "duplex-arena.selector" (list . "worker") | nindent 14 }}
      ports: [{protocol: TCP, port: 8081}]
