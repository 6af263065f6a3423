# Every process migrates the database at startup, under a lock. This Job runs before an upgrade, so
# that a failed migration or a wrong database or storage URL aborts the upgrade while the old pods
# still serve requests.
apiVersion: batch/v1
kind: Job
metadata: {{- include "duplex-arena.metadata" (list . "migration" .Release.Namespace) | nindent 2 }}
  annotations:
    helm.sh/hook: pre-upgrade
    helm.sh/hook-delete-policy: before-hook-creation,hook-succeeded
spec: {{- include "duplex-arena.adminJob" (list . "migrate") | nindent 2 }}
