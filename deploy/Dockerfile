# From the repository's root: docker build -f deploy/Dockerfile -t moesaic .
# The devel image has nvcc for DeepGEMM, and gcc for Triton. The host needs a driver for CUDA 13.
FROM nvidia/cuda:13.0.2-devel-ubuntu24.04

# Triton needs Python's headers, and NCCL and NVSHMEM need the verbs libraries for RDMA.
RUN apt-get update \
    && apt-get install --yes --no-install-recommends python3-venv python3-dev libibverbs1 ibverbs-providers tini \
    && rm -rf /var/lib/apt/lists/*

RUN python3 -m venv /opt/moesaic
ENV PATH=/opt/moesaic/bin:$PATH
COPY pyproject.toml README.md LICENSE /src/
COPY moesaic /src/moesaic
RUN pip install --no-cache-dir "/src[hopper,deepep,nixl]"

# tini reaps the compilers that a killed worker leaves behind.
ENTRYPOINT ["tini", "--", "moesaic"]
CMD ["--help"]
