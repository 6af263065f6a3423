{{- $name := include "duplex-arena.fullname" . }}
{{- $metadata := include "duplex-arena.metadata" (list . "worker" (include "duplex-arena.teamsNamespace" .)) }}
{{- $clusterRoleName := printf "%s-%s-nodes" .Release.Namespace $name }}
# These roles are the worker's only permissions. It has none in its own namespace, and it cannot
# read any Secret through the Kubernetes API.
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata: {{- $metadata | nindent 2 }}
rules:
  - {apiGroups: [batch], resources: [jobs], verbs: [create, list, watch, delete]}
  - {apiGroups: [""], resources: [pods], verbs: [list, watch, patch]}
  - {apiGroups: [""], resources: [pods/log], verbs: [get]}
  - {apiGroups: [""], resources: [secrets], verbs: [create]}
  - {apiGroups: [""], resources: [events], verbs: [list]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata: {{- $metadata | nindent 2 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ $name }}-worker}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-worker, namespace: {{ .Release.Namespace | quote }}}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRole
metadata:
  name: {{ $clusterRoleName }}
  labels: {{- include "duplex-arena.labels" . | nindent 4 }}
rules:
  - {apiGroups: [""], resources: [nodes], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: ClusterRoleBinding
metadata:
  name: {{ $clusterRoleName }}
  labels: {{- include "duplex-arena.labels" . | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: ClusterRole, name: {{ $clusterRoleName }}}
subjects:
  - {kind: ServiceAccount, name: {{ $name }}-worker, namespace: {{ .Release.Namespace | quote }}}
