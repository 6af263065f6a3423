# These are the values that an installation must set. values.yaml documents all other values.
image: registry.example.org/duplex-arena:0.1.0
imagePullSecrets: [registry-push]
secret: arena
storage:
  url: s3://arena/server
  endpoint: https://s3.example.org
registry:
  address: registry.example.org/submissions
  secret: registry-push
teams:
  pullSecrets: [registry-pull]
backup:
  claim: arena-backup
ingress:
  enabled: true
  host: arena.example.org
  tlsSecret: arena-tls
