"""Container images: validation of archives and references, the Docker image store, and
registries.
"""
