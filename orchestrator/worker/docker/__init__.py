"""The executor that runs agents in the Docker engine of the worker's machine."""
