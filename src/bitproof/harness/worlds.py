"""How many ranks a suite runs on, given its options and this machine's devices."""

from bitproof import devices
from bitproof.errors import BadInput
from bitproof.harness.options import Options

MAX_CPU_DEVICES = 16
_TRAINING_RANKS = 2  # the fewest that shard anything


def under_torchrun(options: Options) -> list[int]:
    """The world sizes to run. Each rank needs a GPU of its own."""
    kind = options.device.partition(":")[0]
    if kind == "xla":
        raise BadInput(f"{options.suite} checks FSDP2, which does not run on XLA: see nox -s xla")
    nodes = options.cluster.nnodes
    if kind == "cpu":
        worlds = options.ranks or ([nodes] if nodes > 1 else list(_usual(options)))
    elif options.device == "cuda":
        worlds = _on_gpus(options, nodes * devices.count_gpus())
        devices.require_gpus(max(worlds) // nodes)
    else:
        raise BadInput(
            f"ranks take --device cpu or cuda, not {options.device!r}. "
            "Choose GPUs with CUDA_VISIBLE_DEVICES"
        )
    return [max(worlds)] if options.definition.one_world else worlds


def _usual(options: Options) -> tuple[int, ...]:
    return options.definition.ranks or (_TRAINING_RANKS,)


def _on_gpus(options: Options, gpus: int) -> list[int]:
    if options.cluster.one_per_gpu:
        if set(options.ranks) - {gpus}:
            raise BadInput(f"--ranks differs from one for each of {gpus} GPUs (--nproc-per-node)")
        return [gpus]
    if options.ranks:
        return options.ranks
    if options.cluster.nnodes > 1:
        return [gpus]
    if options.definition.one_world:
        return [min(_TRAINING_RANKS, gpus)]
    usual = _usual(options)
    # With too few GPUs, the least usual size is kept, and refused.
    return sorted({n for n in usual if n < gpus} | {max(gpus, min(usual))})


def warnings(options: Options, worlds: list[int]) -> list[str]:
    cluster = options.cluster
    if options.device != "cuda":
        return [
            "--nproc-per-node gives no count, and there is no GPU to count"
        ] * cluster.one_per_gpu
    chosen = options.ranks or cluster.one_per_gpu or cluster.nnodes > 1
    if not chosen and (most := max(worlds)) < max(_usual(options)):
        return [f"{most} GPU(s) are visible, so no case runs on more ranks"]
    return []


def on_xla(options: Options) -> list[int]:
    """The CPU makes as many XLA devices as it is asked for. A TPU host runs on all of its own."""
    if options.device not in ("xla", "cpu") or options.cluster.nnodes > 1:
        raise BadInput(f"on XLA, {options.suite} takes --device xla and one machine")
    here = devices.count_xla_devices()
    if devices.xla_platform() == "CPU":
        if max(options.ranks, default=0) > MAX_CPU_DEVICES:
            raise BadInput(f"--ranks: at most {MAX_CPU_DEVICES} XLA devices share one CPU")
        return options.ranks or ([1, 2, 3, 4] if options.full else [1, 2, 4])
    devices.require_one_tpu_host()
    if set(options.ranks) - {here}:
        raise BadInput(f"a TPU host runs on all of its {here} devices: leave out --ranks")
    return [here]
