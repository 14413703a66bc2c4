# shellcheck shell=bash
# Shared by the scripts, which source it from the root of the checkout.

# PyPI has no CPU-only torch. PIP_FIND_LINKS names another page or folder that holds the wheel.
torch_wheels=${PIP_FIND_LINKS:-https://download.pytorch.org/whl/cpu/torch/}

say() { printf '%s: %s\n' "${0##*/}" "$*" >&2; }

# refuse CODE MESSAGE: 2 is wrong use, 3 is something missing on this machine.
refuse() {
  say "$2"
  exit "$1"
}

# For -h or --help, prints the comment at the top of the script.
offer_help() {
  [[ ${1:-} == -h || ${1:-} == --help ]] || return 0
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "scripts/${0##*/}"
  exit 0
}

# The locks hold x86-64 wheels, so an engine of another architecture has to emulate the images.
need_engine() {
  local machine
  machine=$(docker info --format '{{.Architecture}}' 2>/dev/null) || machine=
  [[ -n $machine ]] || refuse 3 "no Docker engine answers"
  [[ $machine != x86_64 && ${DOCKER_DEFAULT_PLATFORM:-} != linux/amd64 ]] || return 0
  say "the images are x86-64 only, and this engine is $machine: using --platform linux/amd64."
  say "That needs emulation, is slow, and reaches no GPU. To check this machine: docs/deploying.md"
  export DOCKER_DEFAULT_PLATFORM=linux/amd64
}

# For the TPU image with no TPU. On a TPU VM, torch-xla would ask the metadata server for the type.
# shellcheck disable=SC2034
xla_on_cpu=(--env PJRT_DEVICE=CPU --env TPU_SKIP_MDS_QUERY=1 --env TPU_ACCELERATOR_TYPE=v4-8)

image_name() {
  case $1 in
    cpu) echo appliance ;;
    cuda | tpu) echo "appliance:$1" ;;
    *) refuse 2 "unknown image '$1'. Choose from: cpu, cuda, tpu" ;;
  esac
}

# in_image IMAGE RESULTS COMMAND...: offline and as this user, with the reports in RESULTS.
# `docker_options` holds any more options for docker run.
docker_options=()
in_image() {
  local image=$1 results=$2
  shift 2
  mkdir -p "$results"
  docker run --rm --network none --user "$(id -u):$(id -g)" --volume "$results:/results" \
    --env "BITPROOF_IMAGE=$(docker image inspect --format '{{.Id}}' "$image")" \
    ${docker_options[@]+"${docker_options[@]}"} "$image" "$@"
}

# Makes .venv hold the given lock files and this checkout, and puts it first on PATH.
use_venv() {
  if [[ $(uname -sm) != "Linux x86_64" ]]; then
    say "the locked environment is for Linux on x86_64. Elsewhere: pip install '.[torchao]'"
    exit 3
  fi
  if ! .venv/bin/python -m pip --version >/dev/null 2>&1; then
    local python candidate
    for candidate in python3.11 python3 "$(uv python find 3.11 2>/dev/null || true)"; do
      if "$candidate" -c 'import ensurepip, sys; sys.exit(sys.version_info[:2] != (3, 11))' 2>/dev/null; then
        python=$candidate
        break
      fi
    done
    if [[ -z ${python:-} ]]; then
      say "needs Python 3.11 with venv: apt install python3.11-venv, or uv python install 3.11"
      exit 3
    fi
    "$python" -m venv --clear .venv
  fi
  local lock stamp
  for lock in "$@"; do
    stamp=.venv/${lock//\//-}
    if ! cmp -s "$lock" "$stamp"; then
      say "installing $lock into .venv"
      .venv/bin/python -m pip install --quiet --require-hashes --find-links "$torch_wheels" -r "$lock"
      cp "$lock" "$stamp"
    fi
  done
  if [[ $(cat .venv/checkout 2>/dev/null) != "$PWD $(cksum <pyproject.toml)" ]]; then
    .venv/bin/python -m pip install --quiet --no-deps --no-build-isolation --editable .
    echo "$PWD $(cksum <pyproject.toml)" >.venv/checkout
  fi
  export PATH=$PWD/.venv/bin:$PATH
}

# A base image for machines that reach Debian's packages but no image registry.
local_base=bitproof-base:bookworm
bootstrap_base() {
  mmdebstrap --quiet --variant=minbase --include=ca-certificates bookworm - |
    docker import - "$local_base"
}
