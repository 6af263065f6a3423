"""The sandbox back end that runs an agent in a Kubernetes pod."""
