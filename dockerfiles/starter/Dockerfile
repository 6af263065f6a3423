# The image of the starter agent. Run this in the repository's root:
#   docker build --platform linux/amd64 -f dockerfiles/starter/Dockerfile -t starter .
# BASE can be any image with Python 3.11 or later and pip, including a CUDA image.
ARG BASE=python:3.14-slim
FROM ${BASE}

# To build without a network, put the wheels in wheels/ and pass --build-arg PIP_NO_INDEX=1.
ARG PIP_NO_INDEX=0
WORKDIR /src
COPY duplex_sim duplex_sim
COPY dockerfiles/starter/requirements.txt .
COPY dockerfiles/starter/wheels wheels
RUN pip install --no-cache-dir --find-links wheels -r requirements.txt

# The sandbox has no network and does not run as root. Copy weights here, readable by every user.
WORKDIR /app
COPY dockerfiles/starter/agent.py .
RUN chmod -R a+rX /app

ENV ARENA_HOST=0.0.0.0 PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8000
CMD ["python", "agent.py"]
