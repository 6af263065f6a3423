# Any base image with Python 3.11 or later and pip works, including a CUDA image.
FROM python:3.14-slim

WORKDIR /app
COPY sdk sdk
COPY requirements.txt .
RUN pip install --no-cache-dir -r requirements.txt

# The sandbox has no network, so download weights here, to a directory that every user can read:
#   ENV HF_HOME=/models
#   RUN hf download ORGANISATION/MODEL && chmod -R a+rX /models
#   ENV HF_HUB_OFFLINE=1

COPY . .
RUN chmod -R a+rX /app

ENV ARENA_HOST=0.0.0.0
USER 65532:65532
CMD ["python", "agent.py"]
