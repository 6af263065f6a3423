# The image of the server, its workers and the simulator pods. Run this in the repository's root:
#   docker build -f dockerfiles/server/Dockerfile -t duplex-arena .
# BASE must have CPython 3.14, pip and ldd. The worker uses ldd to assemble the relay's image.
ARG BASE=python:3.14-slim
FROM ${BASE}

# To build without a network, put the wheels in wheels/ and pass --build-arg PIP_NO_INDEX=1.
ARG PIP_NO_INDEX=0
WORKDIR /src
COPY dockerfiles/server/wheels wheels
COPY README.md constraints.txt pyproject.toml ./
COPY duplex_sim duplex_sim
COPY scoring scoring
COPY orchestrator orchestrator
# Set EXTRAS=postgres,models to score the suites that need neural models.
ARG EXTRAS=postgres
RUN pip install --no-cache-dir --find-links wheels -c constraints.txt ".[${EXTRAS}]"

# The user is numeric, so that Kubernetes can verify that it is not root. Any other user also works.
RUN python -c "import os; os.mkdir('/data'); os.chown('/data', 10001, 10001)"
USER 10001:10001
WORKDIR /data
ENV ARENA_DATA=/data ARENA_UNPACK_DIR=/data HF_HOME=/data/models HOME=/tmp PYTHONUNBUFFERED=1
EXPOSE 8080
ENTRYPOINT ["arena"]
CMD ["serve", "--host", "0.0.0.0"]
