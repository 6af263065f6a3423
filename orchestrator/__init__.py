"""The orchestrator package holds the command line, sandboxes, runs, server and worker."""
