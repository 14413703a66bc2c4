# The appliance, with the targets cpu (the default), cuda and tpu. See docs/deploying.md.
ARG BASE=debian:bookworm-20260918-slim@sha256:3783cc01769c7b2b1b83a5c5ad96c815348e28ed7da68e2e3687004faa906251
# BuildKit, which alone sets BUILDARCH, skips the stages that a target does not need. The classic
# builder runs them all, so there the steps of a large image do nothing unless LARGE names it.
ARG LARGE=${BUILDARCH:+cuda,tpu}

FROM ${BASE} AS system
# torch.compile and Triton need a C++ compiler and the Python headers at run time. The logs and
# caches hold the time of the build. SOURCE_DATE_EPOCH keeps it out of /etc/shadow and of bytecode.
RUN export DEBIAN_FRONTEND=noninteractive SOURCE_DATE_EPOCH=0 \
 && apt-get update \
 && apt-get install -y --no-install-recommends ca-certificates g++ python3.11 libpython3.11-dev \
 && useradd --uid 1000 --no-create-home --no-log-init --home-dir /tmp bitproof \
 && install -d -m 1777 /results \
 && rm -rf /var/lib/apt/lists/* /var/log/* /var/cache/apt/* /var/cache/ldconfig/*

# Only /opt/venv leaves the stages that follow from this one, so no wheel, mirror or certificate of
# the host is in an image. build-inputs/ca.pem is optional, for a proxy that re-signs TLS.
FROM system AS installer
ENV PATH=/opt/venv/bin:$PATH SOURCE_DATE_EPOCH=0 PYTHONDONTWRITEBYTECODE=1 \
    PIP_NO_CACHE_DIR=1 PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_DEFAULT_TIMEOUT=180
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3.11-venv \
 && python3.11 -m venv /opt/venv
COPY images/build/when build-input[s]/ca.pe[m] /inputs/
RUN [ ! -f /inputs/ca.pem ] || pip config --global set global.cert /inputs/ca.pem

FROM installer AS cpu-packages
# build-inputs/ may also hold torch's CPU wheel, which PyPI does not have.
ARG TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/
ARG PIP_INDEX_URL
COPY images/build/install images/cpu/requirements.txt build-input[s]/*.whl /inputs/
RUN [ "$(dpkg --print-architecture)" = amd64 ] \
 || { echo "These images are for x86-64 only: build with --platform linux/amd64" >&2; exit 1; } \
 && /inputs/install --find-links "$TORCH_WHEELS"

# What the three images share.
FROM system AS base
RUN mkdir -p /appliance/packages && dpkg-query --show >/appliance/packages/debian.txt \
 && ln -s /opt/venv/packages.txt /appliance/packages/python.txt
ARG BASE
LABEL org.opencontainers.image.title=bitproof \
      org.opencontainers.image.description="Checks FP8 and FP4 training, bit for bit" \
      org.opencontainers.image.licenses=MIT \
      org.opencontainers.image.base.name=$BASE
# USER gives a name to a uid that has no passwd entry, which torch's caches ask for.
ENV PATH=/opt/venv/bin:$PATH HOME=/tmp USER=bitproof PYTHONDONTWRITEBYTECODE=1 \
    BITPROOF_RESULTS=/results
WORKDIR /appliance
USER 1000
CMD ["/appliance/usage"]

# bitproof itself. A change to the source repeats only this stage.
FROM cpu-packages AS project
COPY --from=base /appliance/packages/debian.txt /inputs/
COPY pyproject.toml README.md LICENSE noxfile.py /source/
COPY images /source/images
COPY suites /source/suites
COPY src /source/src
RUN /source/images/build/project

FROM base AS cpu
COPY --from=cpu-packages /opt/venv /opt/venv
COPY --from=project /project/cpu /
ENV BITPROOF_PROMISES=bitproof,torchao

FROM installer AS cuda-torch
ARG LARGE
ARG PIP_INDEX_URL
COPY images/cuda/build.txt /inputs/
RUN sed '/^transformer-engine-torch==/,+1d' /inputs/build.txt >/inputs/wheels.txt \
 && /inputs/when cuda pip install --no-compile --no-deps --require-hashes --only-binary :all: \
      -r /inputs/wheels.txt

# PyPI has the extension as source only. Unless forced, its build downloads an unpinned binary.
# Each compiler takes up to 3 GB, hence the cap on jobs.
FROM cuda-torch AS cuda-extension
ARG LARGE
ARG PIP_INDEX_URL
COPY images/build/precompiling-g++ /inputs/
RUN mkdir /wheels \
 && grep -A1 '^transformer-engine-torch==' /inputs/build.txt >/inputs/extension.txt \
 && CXX=/inputs/precompiling-g++ MAX_JOBS=$(($(nproc) < 4 ? $(nproc) : 4)) \
    NVTE_PYTORCH_FORCE_BUILD=TRUE NVTE_BUILD_USE_NVIDIA_WHEELS=1 \
    /inputs/when cuda pip wheel --verbose --no-deps --no-build-isolation --require-hashes \
      --wheel-dir /wheels -r /inputs/extension.txt

# The lock is complete, and pip's resolver would refuse images/cuda/overrides.in.
FROM cuda-torch AS cuda-packages
ARG LARGE
ARG PIP_INDEX_URL
COPY --from=cuda-extension /wheels /wheels
COPY images/build/install images/cuda/requirements.txt /inputs/
RUN /inputs/when cuda pip install --no-compile --no-deps --no-index --find-links /wheels \
      transformer-engine-torch \
 && /inputs/when cuda /inputs/install --no-deps

FROM base AS cuda
COPY --from=cuda-packages /opt/venv /opt/venv
COPY --from=project /project/cuda /
# The container toolkit and enroot read NVIDIA_*. Some Kubernetes plugins put the driver in
# /usr/local/nvidia.
ENV BITPROOF_DEVICE=cuda BITPROOF_PROMISES=bitproof,torchao,transformer_engine \
    NVIDIA_VISIBLE_DEVICES=all NVIDIA_DRIVER_CAPABILITIES=compute,utility \
    NVIDIA_REQUIRE_CUDA="cuda>=13.0" LD_LIBRARY_PATH=/usr/local/nvidia/lib64

FROM installer AS tpu-packages
ARG LARGE
ARG PIP_INDEX_URL
COPY images/build/install images/tpu/requirements.txt /inputs/
RUN /inputs/when tpu /inputs/install

FROM base AS tpu
COPY --from=tpu-packages /opt/venv /opt/venv
COPY --from=project /project/tpu /
ENV BITPROOF_DEVICE=xla BITPROOF_PROMISES=bitproof,torch_xla

FROM cpu
