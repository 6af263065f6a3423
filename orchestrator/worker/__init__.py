"""The worker, which claims jobs from the queue and runs them in Docker or on Kubernetes."""
