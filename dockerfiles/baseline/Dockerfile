# The image of the baseline agent, including its weights. Run this in the repository's root:
#   docker build --platform linux/amd64 -f dockerfiles/baseline/Dockerfile -t baseline .
# The torch wheels install the CUDA libraries, so the base image does not need CUDA.
# BASE must have Python 3.14, for which constraints.txt is resolved.
ARG BASE=python:3.14-slim
FROM ${BASE}

# To build without a network, put the wheels in wheels/ and pass --build-arg PIP_NO_INDEX=1.
ARG PIP_NO_INDEX=0
WORKDIR /app
COPY dockerfiles/baseline/requirements.txt constraints.txt ./
COPY dockerfiles/baseline/wheels wheels
# The agent uses only the Silero model file of faster-whisper, so its dependencies are skipped.
RUN pip install --no-cache-dir --find-links wheels -c constraints.txt -r requirements.txt \
    && pip install --no-cache-dir --find-links wheels -c constraints.txt --no-deps faster-whisper
# Libraries of the base image may lack bytecode, which cannot be cached on a read-only root.
RUN python -c "from transformers import AutoModelForCausalLM, WhisperForConditionalGeneration"

# These are model names on Hugging Face. An empty value selects the agent's default.
ARG WHISPER=""
ARG LLM=""
ARG VOICES=""
# To build without a network, put the model cache in hub/ and pass --build-arg HF_HUB_OFFLINE=1.
ARG HF_HUB_OFFLINE=0
ENV BASELINE_WHISPER=${WHISPER} BASELINE_LLM=${LLM} BASELINE_VOICES=${VOICES} \
    HF_HUB_CACHE=/models
COPY dockerfiles/baseline/hub /models
COPY duplex_sim/agents/baseline/weights.py ./
# The sandbox's user is not root. Readable files are skipped, because chmod copies a file into
# this layer.
RUN python weights.py && find /models ! -type l ! -perm -004 -exec chmod a+rX {} +

# The baseline agent is not part of the SDK distribution. Its source is copied last, so that editing
# it does not invalidate the layers that hold the libraries and the weights.
COPY duplex_sim duplex_sim
RUN chmod -R a+rX duplex_sim

ENV HF_HUB_OFFLINE=1 HF_HUB_DISABLE_PROGRESS_BARS=1 ARENA_HOST=0.0.0.0 PYTHONUNBUFFERED=1
USER 65532:65532
EXPOSE 8000
CMD ["python", "-m", "duplex_sim.agents.baseline"]
