apiVersion: v2
name: duplex-arena
description: Evaluation server for spoken-dialogue challenges
type: application
version: 0.1.0
appVersion: 0.1.0
# Agent pods use a sidecar container, which needs Kubernetes 1.29.
kubeVersion: ">=1.29.0-0"
