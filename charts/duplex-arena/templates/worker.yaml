{{- $name := include "duplex-arena.fullname" . }}
{{- $metadata := include "duplex-arena.metadata" (list . "worker" .Release.Namespace) }}
{{- $selector := include "duplex-arena.selector" (list . "worker") }}
{{- $teams := .Values.teams }}
{{- $blockedAddresses := $teams.alsoBlocked }}
{{- /* Many clusters allow DNS traffic from every pod, which an agent could use to exfiltrate the dataset. */}}
{{- with lookup "v1" "Service" "kube-system" "kube-dns" | dig "spec" "clusterIP" "None" }}
{{- if ne . "None" }}
{{- $blockedAddresses = append $blockedAddresses (printf "%s:53" .) }}
{{- end }}
{{- end }}
{{- $clusterSettings := dict
  "namespace" (include "duplex-arena.teamsNamespace" .)
  "image" .Values.image
  "runtime_class" $teams.runtimeClass
  "pull_secrets" $teams.pullSecrets
  "node_selector" $teams.nodeSelector
  "tolerations" $teams.tolerations
  "simulator_cpus" $teams.simulator.cpus
  "simulator_memory_gb" $teams.simulator.memoryGb
  "slots" $teams.slots
  "most_processes" $teams.mostProcesses
  "allow_node_traffic" $teams.allowNodeTraffic
  "also_blocked" $blockedAddresses
  "placing_s" $teams.patience.placing
  "pulling_s" $teams.patience.pulling
  "isolating_s" $teams.patience.isolating
  | toYaml }}
apiVersion: v1
kind: ServiceAccount
metadata: {{- $metadata | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccountAnnotations }}
---
apiVersion: v1
kind: ConfigMap
metadata: {{- $metadata | nindent 2 }}
data:
  cluster.yaml: | {{- $clusterSettings | nindent 4 }}
---
apiVersion: apps/v1
kind: Deployment
metadata: {{- $metadata | nindent 2 }}
spec:
  # At most one worker may run, because two workers would allocate the same GPUs.
  replicas: {{ ternary 1 0 .Values.worker.enabled }}
  strategy: {type: Recreate}
  selector:
    matchLabels: {{- $selector | nindent 6 }}
  template:
    metadata:
      labels: {{- $selector | nindent 8 }}
      annotations:
        checksum/cluster: {{ sha256sum $clusterSettings | quote }}
    spec:
      {{- include "duplex-arena.pod" . | nindent 6 }}
      serviceAccountName: {{ $name }}-worker
      # With a shared process namespace, the pod's PID 1 reaps the orphaned subprocesses of jobs.
      shareProcessNamespace: true
      # The worker needs this time to delete teams' pods and requeue their jobs.
      terminationGracePeriodSeconds: 60
      containers:
        - name: worker
          {{- include "duplex-arena.container" . | nindent 10 }}
          args: [worker, --name=cluster, --min-free-gb=0]
          envFrom:
            {{- include "duplex-arena.envFrom" . | nindent 12 }}
            {{- with .Values.worker.secret }}
            - secretRef: {name: {{ . | quote }}}
            {{- end }}
          env:
            - {name: ARENA_CLUSTER, value: /etc/arena/cluster.yaml}
            - name: ARENA_POD_IP
              valueFrom:
                fieldRef: {fieldPath: status.podIP}
            {{- include "duplex-arena.monitoringEnv" . | nindent 12 }}
            {{- include "duplex-arena.env" . | nindent 12 }}
          ports:
            - {name: shards, containerPort: 8081}
          startupProbe:
            tcpSocket: {port: shards}
            periodSeconds: 1
            failureThreshold: 600
          livenessProbe:
            tcpSocket: {port: shards}
            failureThreshold: 6
          resources: {{ toJson .Values.worker.resources }}
          volumeMounts:
            - {name: cluster, mountPath: /etc/arena, readOnly: true}
            {{- include "duplex-arena.volumeMounts" . | nindent 12 }}
      volumes:
        - name: cluster
          configMap: {name: {{ $name }}-worker}
        {{- include "duplex-arena.volumes" (list . .Values.worker.scratchGb) | nindent 8 }}
