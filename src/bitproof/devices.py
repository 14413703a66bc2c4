"""Which device to run on. Importing this loads no torch."""

import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from traceback import extract_tb
from typing import TYPE_CHECKING

from bitproof.errors import BadInput, CannotRun, brief, unknown

if TYPE_CHECKING:
    import torch

# The GPUs that `--simulate` takes, and the compute capability of each.
SIMULATED_GPUS = {"a100": (8, 0), "ada": (8, 9), "h100": (9, 0), "b200": (10, 0)}
_SIMULATED_CUDA = "13.0"  # as in the CUDA image
_simulated: str | None = None

_DEV = Path("/dev")
_SHM = Path("/dev/shm")
_LEAST_SHM = 256 << 20  # bytes. A choice, between Docker's default of 64 MiB and the 1 GiB advised
_EXCLUSIVE = (
    "If its compute mode is EXCLUSIVE_PROCESS, use MPS or `nvidia-smi --compute-mode=DEFAULT`: "
    "a suite's own process and rank 0 both use the first GPU"
)
TPU_FLAGS = "--privileged --network host --ulimit memlock=-1 --shm-size 16g"


def default_device() -> str:
    """The device that the image was built for, or the CPU outside an image."""
    return os.environ.get("BITPROOF_DEVICE") or "cpu"


def open_device(name: str) -> "torch.device":
    """The device. If it cannot be used this raises with the reason, and never falls back."""
    import torch

    try:
        device = torch.device(name)
    except RuntimeError as error:
        raise BadInput(f"unknown device {name!r}: use cpu, cuda, cuda:N or xla") from error
    if device.type == "cuda":
        count_gpus(name)
    if device.type == "xla":
        find_xla()
    try:
        torch.ones(1, device=device).item()
    except Exception as error:
        advice = xla_warnings() if device.type == "xla" else []
        if "busy or unavailable" in str(error):
            advice.append(_EXCLUSIVE)
        said = ". ".join([f"--device {name} does not work: {brief(error)}", *advice])
        raise CannotRun(said) from error
    return device


def count_gpus(name: str = "cuda") -> int:
    """How many GPUs are visible. It raises if none is, and takes no context on any."""
    import torch

    if not torch.cuda.is_available():
        why = (
            "no GPU is visible. Check the driver, and give docker run --gpus all, or apptainer --nv"
            if torch.backends.cuda.is_built()
            else f"torch {torch.__version__} is built without CUDA, so it sees no GPU"
        )
        raise CannotRun(f"--device {name}: {why}")
    return torch.cuda.device_count()


def require_gpus(ranks: int) -> None:
    """Refuse to start this many ranks on this machine's GPUs, if they could not work."""
    if ranks > (gpus := count_gpus()):
        raise CannotRun(f"{ranks} ranks need {ranks} GPUs, and this machine has {gpus}")
    if ranks == 1 or os.environ.get("NCCL_SHM_DISABLE") == "1":
        return
    size = shutil.disk_usage(_SHM).total if _SHM.exists() else 0
    if size < _LEAST_SHM:
        raise CannotRun(
            f"{_SHM} has {size >> 20} MiB, and NCCL may need more between {ranks} GPUs. "
            "Give docker run --shm-size 1g, or set NCCL_SHM_DISABLE=1"
        )


def require_shared_gpu() -> None:
    """Refuse a GPU that no other process can open while this one has it open."""
    program = "import torch; torch.ones(1, device='cuda').item()"
    done = subprocess.run([sys.executable, "-P", "-c", program], capture_output=True, text=True)
    if done.returncode and "busy or unavailable" in done.stderr:
        raise CannotRun(f"a second process cannot open the GPU. {_EXCLUSIVE}")


def compute_capability(device: "torch.device") -> tuple[int, int] | None:
    """Of an NVIDIA GPU, or of the one that this process simulates on its CPU. Otherwise None."""
    import torch

    if gpu := simulated_gpu(device):
        return SIMULATED_GPUS[gpu]
    if device.type == "cuda" and torch.version.cuda:  # ROCm's devices are called "cuda" too
        return torch.cuda.get_device_capability(device)
    return None


def cuda_version(device: "torch.device") -> tuple[int, ...]:
    """The major and minor version of the CUDA that serves a real or a simulated GPU."""
    import torch

    version = _SIMULATED_CUDA if simulated_gpu(device) else torch.version.cuda or "0.0"
    return tuple(map(int, version.split(".")[:2]))


def check_simulation(gpu: str | None, device: str) -> None:
    """Refuse a `--simulate` that names no known GPU, or comes with a device other than the CPU."""
    if gpu is not None and gpu not in SIMULATED_GPUS:
        raise unknown("GPU", gpu, SIMULATED_GPUS)
    if gpu and device != "cpu":
        raise BadInput(f"--simulate {gpu} runs on a CPU, and not on {device}: give --device cpu")


def simulated_gpu(device: "torch.device") -> str | None:
    """The name of the GPU that this device stands in for, if any."""
    return _simulated if device.type == "cpu" else None


def set_simulated_gpu(name: str | None) -> None:
    """For `bitproof.simulate`, which also gives the CPU that GPU's operators."""
    global _simulated
    _simulated = name


def xla_platform() -> str:
    """torch-xla's name for what is behind its devices."""
    return os.environ.get("PJRT_DEVICE") or "TPU"


def find_xla() -> None:
    """Import torch-xla and check that its platform is here, without claiming a chip.

    Left to itself, torch-xla falls back to the CPU when there is no TPU.
    """
    platform = xla_platform()
    if platform not in ("CPU", "TPU"):
        raise BadInput(f"PJRT_DEVICE={platform} is not supported: use TPU or CPU")
    os.environ["PJRT_DEVICE"] = platform
    if platform == "CPU":
        # On a TPU VM, torch-xla's import would ask the metadata server for the type of the chips.
        os.environ.setdefault("TPU_SKIP_MDS_QUERY", "1")
        os.environ.setdefault("TPU_ACCELERATOR_TYPE", "v4-8")  # any type that it can parse
    try:
        from torch_xla._internal import tpu
    except Exception as error:
        raise CannotRun(_why_no_xla(error)) from error
    if platform == "CPU":
        return
    if not tpu.num_available_chips():
        raise CannotRun(
            f"no TPU is visible. On a TPU VM, give docker run {TPU_FLAGS}. "
            "To run XLA on the CPU instead, set PJRT_DEVICE=CPU"
        )
    # A container sees the chips on the PCI bus even without their device files.
    files = [*_DEV.glob("accel*"), *_DEV.glob("vfio/[0-9]*")]
    if not files:
        raise CannotRun(f"this machine has a TPU, but no device file. Give docker run {TPU_FLAGS}")
    if not any(os.access(file, os.R_OK | os.W_OK) for file in files):
        raise CannotRun(f"user {os.geteuid()} may not open {files[0]}. Give docker run --user 0")


def _why_no_xla(error: Exception) -> str:
    if any(frame.name in ("version", "get_tpu_env") for frame in extract_tb(error.__traceback__)):
        return (
            f"torch-xla cannot learn the type of this machine's TPU ({brief(error)}). It asks the "
            "metadata server, so give docker run --network host, and leave TPU_SKIP_MDS_QUERY unset"
        )
    missing = isinstance(error, ModuleNotFoundError) and "torch_xla" in (error.name or "")
    why = "is not installed" if missing else f"does not load ({brief(error)})"
    return (
        f"torch-xla {why}. Use the image appliance:tpu, or install torch-xla and torch "
        "of the same version"
    )


def count_xla_devices() -> int:
    """How many ranks a launch on this host starts. It claims no chip."""
    find_xla()
    if xla_platform() == "CPU":
        return int(os.environ.get("CPU_NUM_DEVICES", 1))
    from torch_xla._internal import tpu

    return tpu.num_local_processes() * tpu.num_logical_cores_per_chip()


def require_one_tpu_host() -> None:
    """On a slice of several hosts, a launch waits for the others, and numbers ranks across all."""
    from torch_xla._internal import tpu

    processes = tpu.process_bounds_size()  # on all hosts, if TPU_PROCESS_BOUNDS gives it
    alone = processes <= tpu.num_available_chips() if processes else tpu.num_tpu_workers() == 1
    if not alone:
        raise CannotRun(
            "this TPU slice has several hosts, and bitproof runs on one. To use one chip here, set "
            "TPU_PROCESS_BOUNDS=1,1,1 TPU_CHIPS_PER_PROCESS_BOUNDS=1,1,1 TPU_VISIBLE_CHIPS=0"
        )


def xla_warnings() -> list[str]:
    """What may keep libtpu from starting. Only its users report this, so it is not refused."""
    limit = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    if xla_platform() == "CPU" or limit == resource.RLIM_INFINITY or os.geteuid() == 0:
        return []
    return [
        f"locked memory is limited to {limit >> 10} KiB, and libtpu may need more: "
        "give docker run --ulimit memlock=-1, or --user 0"
    ]


def manual_seed(seed: int) -> None:
    """Seed every generator in use. torch's own function leaves out XLA's."""
    import torch

    # torch.manual_seed takes a millisecond, to queue the seed for devices that are not there.
    (torch if torch.cuda.is_available() else torch.default_generator).manual_seed(seed)
    xla = sys.modules.get("torch_xla")
    if xla and xla._XLAC._xla_runtime_is_initialized():
        xla.manual_seed(seed)
