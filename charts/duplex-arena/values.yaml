# Required. The server's image, built from dockerfiles/server. Give each build a unique tag.
image: ""
# The Secrets in this namespace that nodes use to pull the server's image.
imagePullSecrets: []

# Required. A Secret in this namespace whose keys become environment variables: ARENA_DATABASE_URL,
# and AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY unless the service accounts have a cloud identity.
secret: ""

storage:
  # Required. The location of stored files, as s3://BUCKET/PREFIX. It must be empty at installation.
  url: ""
  # The URL of the S3 endpoint. Leave it empty for Amazon S3.
  endpoint: ""
  region: us-east-1
  # The maximum disk space that a pod uses on its node to cache datasets.
  cacheGb: 50

registry:
  # Required. The location of teams' images, as HOST/PREFIX. Start it with http:// to disable TLS.
  address: ""
  # A Secret of the type kubernetes.io/dockerconfigjson in this namespace. Its credentials are used
  # to push to this registry, and to pull from the registries that rounds allow.
  secret: ""

api:
  replicas: 2
  maxUploadGb: 50
  # Each replica applies this rate limit to each user and to each anonymous IP address.
  requestsPerMinute: 6000
  # The proxies whose X-Forwarded-For and X-Forwarded-Proto headers are trusted. With an Ingress,
  # null means all private addresses.
  trustedProxies: null
  resources:
    requests: {cpu: 500m, memory: 512Mi}
    limits: {memory: 4Gi}

# The worker schedules shards. It also validates datasets, pushes images and scores runs.
worker:
  # Disable the worker while you restore a backup.
  enabled: true
  # A Secret with environment variables that only the worker gets, such as ARENA_JUDGE_API_KEY.
  secret: ""
  # The disk space for the run that is being scored and for downloaded models.
  scratchGb: 50
  resources:
    requests: {cpu: "4", memory: 4Gi}
    limits: {memory: 16Gi}

# These settings apply to the pods of agents and their simulators.
teams:
  # The default is the release's namespace with the suffix -teams. Installations must not share it.
  namespace: ""
  # If you create the namespace yourself, label it pod-security.kubernetes.io/enforce=restricted.
  createNamespace: true
  # The Secrets in the teams' namespace that nodes use to pull teams' images and the server's image.
  pullSecrets: []
  # The RuntimeClass of agent pods, such as gvisor.
  runtimeClass: null
  nodeSelector: {}
  tolerations: []
  simulator: {cpus: 1, memoryGb: 2}
  # The maximum number of concurrent shards. With null, only the capacity of the nodes limits it.
  slots: null
  # Enable this if your NetworkPolicy engine does not filter traffic between a pod and its node.
  allowNodeTraffic: false
  # No submission runs if a pod can start more processes than this. null disables the check.
  mostProcesses: 16384
  # Additional addresses, as IP:PORT, that must be unreachable from a pod before its agent starts.
  # The chart adds the Service kube-system/kube-dns if it exists.
  alsoBlocked: []
  # The timeouts in seconds for scheduling a pod, pulling its image and applying its NetworkPolicy.
  patience: {placing: 60, pulling: 3600, isolating: 30}

backup:
  # A PersistentVolumeClaim in this namespace. Setting it creates the backup and restore CronJobs.
  claim: ""
  schedule: "17 3 * * *"

service:
  type: ClusterIP
  port: 80

ingress:
  enabled: false
  host: ""
  className: ""
  # Leave it empty if the Ingress controller already has a certificate for the host.
  tlsSecret: ""
  annotations:
    # Clients upload in chunks of 8 MiB.
    nginx.ingress.kubernetes.io/proxy-body-size: 9m

# These settings apply to all platform pods.
serviceAccountAnnotations: {}
env: []
volumes: []
volumeMounts: []
nodeSelector: {}
tolerations: []

monitoring:
  # serviceMonitor and rules need the Prometheus Operator. `labels` must match its selectors.
  serviceMonitor: {enabled: false, interval: 30s, labels: {}}
  rules: {enabled: false, labels: {}}
  # This creates a ConfigMap that Grafana's sidecar loads.
  dashboard: {enabled: false, labels: {grafana_dashboard: "1"}}
  # A Secret whose key `token` authorizes requests to /metrics. By default, the chart creates one.
  tokenSecret: ""
  # The URL of a Prometheus that scrapes the DCGM exporter. It provides GPU utilization and memory.
  prometheusUrl: ""
