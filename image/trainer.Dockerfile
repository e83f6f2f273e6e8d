# From the repository's root: docker build -f image/trainer.Dockerfile .
# For CPUs, add: --build-arg BASE=debian:bookworm-slim
# torch's wheels bring CUDA's libraries, and nothing here needs nvcc. The base image only adds the variables through
# which a node's driver is mounted and found: GKE relies on its LD_LIBRARY_PATH.
ARG BASE=nvidia/cuda:13.0.2-base-ubuntu24.04
FROM ${BASE} AS system

# g++ and Python's headers are for DeepSpeed's offload optimizer, and for Triton's kernels.
# Without libibverbs and its providers, NCCL sees no InfiniBand and uses TCP.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates g++ ibverbs-providers libibverbs1 python3-dev python3-venv \
 && rm -rf /var/lib/apt/lists/* \
 && python3 -m venv /opt/dpojob
ENV PATH=/opt/dpojob/bin:$PATH PYTHONUNBUFFERED=1

# A stage of its own, so that the rest of pyproject.toml can change and leave the large layer cached.
FROM system AS needs
COPY pyproject.toml image/requirements.py /src/
RUN python /src/requirements.py /src/pyproject.toml trainer > /src/requirements.txt

FROM system
# TORCH_INDEX_URL selects another build of torch.
ARG TORCH_INDEX_URL=""
COPY --from=needs /src/requirements.txt /src/
COPY constraints.txt /src/
RUN pip install --no-cache-dir --constraint /src/constraints.txt --requirement /src/requirements.txt \
      ${TORCH_INDEX_URL:+--extra-index-url "$TORCH_INDEX_URL"}

# NCCL loads EFA's plugin by name, and a pod's env cannot add to LD_LIBRARY_PATH. These are the folders where
# AWS's installer puts it, in a BASE that has it.
RUN printf '%s\n' /opt/amazon/efa/lib /opt/amazon/ofi-nccl/lib /opt/amazon/ofi-nccl/lib/x86_64-linux-gnu \
      > /etc/ld.so.conf.d/efa.conf \
 && ldconfig

COPY . /src
RUN pip install --no-cache-dir --no-deps /src

# Any uid can run this. All that it writes, compiled operations included, goes to the home and /tmp.
ENV HOME=/home/dpojob USER=dpojob
RUN install -d -m 1777 /home/dpojob
WORKDIR /home/dpojob
USER 10001:10001
CMD ["dpojob", "--help"]
