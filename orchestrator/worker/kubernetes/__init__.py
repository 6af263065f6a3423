"""The executor that runs each shard as an agent pod and a simulator pod on Kubernetes."""
