# One image for every node. Build it from the repository root:
#   docker build --platform linux/amd64 -f cluster/Dockerfile -t gevlm .
# Without --platform, an ARM machine such as a Mac builds an image that the x86 nodes cannot run.
# The PyTorch wheel includes the CUDA libraries, and the host provides the driver.
FROM python:3.14-slim-bookworm

# Java is for METEOR. KubeRay's probes use wget, and `ray up` uses rsync and ssh from the head.
RUN apt-get update \
    && apt-get install -y --no-install-recommends default-jre-headless gcc libc6-dev openssh-client procps rsync wget \
    && rm -rf /var/lib/apt/lists/*

WORKDIR /opt/gevlm
COPY pyproject.toml constraints.txt README.md LICENSE ./
COPY gevlm gevlm
COPY serve_app serve_app
COPY jobs jobs
# boto3 is for the autoscaler on AWS.
RUN pip install --no-cache-dir --constraint constraints.txt '.[full]' boto3

# NVIDIA_VISIBLE_DEVICES stays unset: on Kubernetes it would expose a node's GPUs to pods that requested none.
ENV RAY_USAGE_STATS_ENABLED=0 NVIDIA_DRIVER_CAPABILITIES=compute,utility
