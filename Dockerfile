# The appliance. `scripts/build-image` builds it, and so does `docker build -t appliance .`
ARG BASE=debian:bookworm-20260918-slim@sha256:3783cc01769c7b2b1b83a5c5ad96c815348e28ed7da68e2e3687004faa906251

FROM ${BASE} AS system
# torch.compile needs a C++ compiler and the Python headers at run time.
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends \
      ca-certificates g++ python3.11 libpython3.11-dev \
 && rm -rf /var/lib/apt/lists/* \
 && useradd --uid 1000 --no-create-home --home-dir /tmp bitproof \
 && install -d -m 1777 /results

# Only /opt/venv leaves this stage, so no wheel, mirror or certificate of the host is in the image.
FROM system AS cpu-packages
RUN apt-get update \
 && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends python3.11-venv \
 && python3.11 -m venv /opt/venv
# build-inputs/ is optional: a torch wheel, and ca.pem for a proxy that re-signs TLS.
COPY images/cpu/requirements.txt build-input[s]/* /inputs/
ARG TORCH_WHEELS=https://download.pytorch.org/whl/cpu/torch/
ARG PIP_INDEX_URL
RUN if [ -f /inputs/ca.pem ]; then export PIP_CERT=/inputs/ca.pem; fi \
 && /opt/venv/bin/pip install --no-cache-dir --disable-pip-version-check --timeout 180 \
      --require-hashes --only-binary :all: --find-links "$TORCH_WHEELS" -r /inputs/requirements.txt \
 && rm -rf /opt/venv/lib/python3.11/site-packages/torch/test

FROM cpu-packages AS cpu-project
COPY pyproject.toml README.md LICENSE /source/
COPY src /source/src
COPY suites /source/suites
# build-id names the image in reports: a hash of the lock and of bitproof's files.
RUN /opt/venv/bin/pip install --no-cache-dir --no-index --no-deps --no-build-isolation \
      --ignore-installed --root /project /source \
 && cd /project/opt/venv \
 && { cat /inputs/requirements.txt; find lib -type f ! -name '*.pyc' ! -name RECORD | sort | xargs sha256sum; } \
      | sha256sum | cut -c1-16 >build-id

FROM system AS cpu
COPY --from=cpu-packages /opt/venv /opt/venv
COPY --from=cpu-project /project/opt/venv /opt/venv
COPY noxfile.py images/usage /appliance/
# USER gives a name to a uid that has no passwd entry, which torch's caches ask for.
ENV PATH=/opt/venv/bin:$PATH \
    HOME=/tmp \
    USER=bitproof \
    PYTHONDONTWRITEBYTECODE=1 \
    BITPROOF_RESULTS=/results \
    BITPROOF_PROMISES=bitproof,torchao
WORKDIR /appliance
USER 1000
CMD ["/appliance/usage"]
