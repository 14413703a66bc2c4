"""The `bitproof train` command. It imports torch late, so that a bad config fails at once."""

import argparse
import logging
import os
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

import yaml

from bitproof import cluster as clusters
from bitproof import devices
from bitproof.backends import Unsupported
from bitproof.cluster import Cluster
from bitproof.errors import BadInput, CannotRun
from bitproof.files import expand_user, real_path
from bitproof.recipes import RECIPES
from bitproof.train.backend import load_backend, recipe_of, spelling_warnings
from bitproof.train.config import flags, migration, notes
from bitproof.train.config.document import read_document
from bitproof.train.config.optimizer_names import PACKAGES
from bitproof.train.config.resolve import Resolver
from bitproof.train.config.schema import Config
from bitproof.train.output.lock import LOCK, lock
from bitproof.train.output.resume import Resume, differences, find_resume, settings_of

_DEVICES = ("cpu", "cuda", "xla")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise BadInput(message)


def _parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="bitproof train",
        usage="%(prog)s CONFIG.yaml [options] [--KEY VALUE ...]",
        description="Fine-tune a causal language model. Any key of the config is a flag too: "
        "--learning-rate 1e-5, --no-fp8, --recipe mxfp8, --fsdp-config.offload-params.",
        allow_abbrev=False,
    )
    add = parser.add_argument
    add("--check", action="store_true", help="check and print the config, and start nothing")
    add("--num-processes", "--num_processes", type=int, metavar="N", help="ranks on all machines")
    add("--main-process-port", "--main_process_port", type=int, metavar="P", help="default: any")
    add(
        "--device", default=devices.default_device(), help="cpu, cuda or xla (default: %(default)s)"
    )
    add(
        "--simulate",
        metavar="GPU",
        help=f"{', '.join(devices.SIMULATED_GPUS)}: its paths, on a CPU",
    )
    add(
        "--capture",
        type=expand_user,
        metavar="FILE",
        help="save one block's tensors of the first step",
    )
    add("--launcher", help=argparse.SUPPRESS)  # axolotl's flag; torchrun is always used
    clusters.add_arguments(parser)
    return parser


def main(arguments: list[str]) -> int:
    args, rest = _parser().parse_known_args([word for word in arguments if word != "--"])
    files, overrides = flags.split(rest)
    if len(files) != 1:
        raise BadInput(f"expected one config file, not {' '.join(files) or 'none'}. See --help")
    devices.check_simulation(args.simulate, args.device)
    path = expand_user(files[0])
    resolver = Resolver()
    try:
        config = resolver.resolve(read_document(path, resolver.notes), overrides)
        resolver.problems += _destinations(config, args.capture)
        resume = find_resume(config, resolver)
    except OSError as error:  # as from a name that is too long, or a folder that is closed to us
        raise BadInput(f"cannot use {error.filename!s:.300}: {error.strerror}") from None
    args.master_port = args.master_port or args.main_process_port
    cluster = clusters.from_arguments(args)
    if not 0 <= (args.main_process_port or 0) < 2**16:
        resolver.problems.append(f"--main-process-port: {args.main_process_port} is not a port")
    cluster.port = cluster.port or args.main_process_port or 0
    world = _world(args, config, cluster, resolver.problems)
    resolver.problems += _mesh(config, world) if world > 0 else []
    warnings = _check_backend(config, args.device, resolver.problems)
    if args.device == "xla":
        _adapt_to_xla(args, config, world, resolver)
    if world > 1:
        resolver.notes.append(notes.MEAN_OF_RANKS)
    if resume and resume.started_in_version_1:
        resolver.notes.append(migration.NOTE)
    if resume:
        resolver.problems += _other_shards(config, resume)
        resolver.notes += differences(resume, settings_of(config, args.device))
    if os.environ.get("RANK", "0") == "0":
        for note in resolver.notes:
            print(f"note: {note}", file=sys.stderr)
        for warning in warnings:
            print(f"bitproof: warning: {warning}", file=sys.stderr)
    resolver.refuse_if_any(path)
    if args.check:
        shown = config.model_dump(mode="json", exclude_none=True)
        print(yaml.safe_dump(shown, sort_keys=False, allow_unicode=True), end="")
    else:
        _train(args, config, cluster, world // cluster.nnodes, resume)
    return 0


def _destinations(config: Config, capture: Path | None) -> list[str]:
    """Problems with the places that the run will write to."""
    problems = []
    home = Path(*config.output_dir.parts[:1])
    if home.name.startswith("~") and not home.exists():
        problems.append(f"output_dir: {home} does not exist: there is no such user")
    if capture and capture.exists() and not capture.is_file():
        problems.append(f"--capture: {capture} is not a plain file")
    if capture and not capture.parent.is_dir():
        made_by_the_run = real_path(config.output_dir).is_relative_to(real_path(capture.parent))
        if not made_by_the_run:
            problems.append(f"--capture: the folder {capture.parent} does not exist")
    return problems


def _other_shards(config: Config, resume: Resume) -> list[str]:
    """Quantized moments lie in blocks, which another number of shards would cut through."""
    before = resume.state.settings.get("dp_shard_size", config.dp_shard_size)
    if config.optimizer not in PACKAGES or before == config.dp_shard_size:
        return []
    return [
        f"optimizer: {config.optimizer} resumes only on the {before} shard(s) that saved "
        f"{resume.folder}, and not on {config.dp_shard_size}"
    ]


def _under_torchrun() -> bool:
    return "TORCHELASTIC_RUN_ID" in os.environ


def _world(args: argparse.Namespace, config: Config, cluster: Cluster, problems: list[str]) -> int:
    """The number of ranks on all nodes: from torchrun, the flags, the config or the devices."""
    if _under_torchrun():
        return int(os.environ["WORLD_SIZE"])
    per_node = cluster.nproc_per_node
    world = (
        args.num_processes if args.num_processes is not None else cluster.nnodes * (per_node or 0)
    )
    if args.num_processes is None and not world:
        world = (config.dp_replicate_size or 1) * (config.dp_shard_size or 0)
        world = world or max(cluster.nnodes * _devices(args), config.dp_replicate_size or 1)
    nodes = cluster.nnodes
    if not 0 < world <= clusters.MAX_RANKS or world != nodes * (per_node or world // nodes):
        problems.append(f"--num-processes: {world} ranks do not fit {nodes} equal node(s)")
    return world


def _devices(args: argparse.Namespace) -> int:
    if args.device != "cuda":
        return 1
    import torch

    return max(torch.cuda.device_count(), 1)


def _mesh(config: Config, world: int) -> list[str]:
    """Fills in the mesh sizes, and returns any problem. Without FSDP, every rank is a replica."""
    replicas, shards = config.dp_replicate_size, config.dp_shard_size
    shards = shards or (max(world // (replicas or 1), 1) if config.fsdp_config else 1)
    replicas = replicas or max(world // shards, 1)
    config.dp_replicate_size, config.dp_shard_size = replicas, shards
    if replicas * shards == world:
        return []
    return [f"dp_shard_size: {replicas} replicas of {shards} shards are not {world} ranks"]


def _adapt_to_xla(args: argparse.Namespace, config: Config, world: int, resolver: Resolver) -> None:
    """On XLA every device holds a shard. Rows are padded, since each new shape is compiled anew."""
    config.dp_replicate_size, config.dp_shard_size = 1, world
    config.pad_to_sequence_len = True
    for owner, key, why in (
        (config, "torch_compile", "XLA compiles every step itself"),
        (config, "fp8_enable_fsdp_float8_all_gather", "weights travel in high precision"),
        (config.fsdp, "offload_params", "shards stay on the device"),
        (config.fsdp, "cpu_ram_efficient_loading", "every rank loads the model"),
    ):
        if getattr(owner, key):
            setattr(owner, key, False)
            resolver.notes.append(f"{key}: no effect on XLA: {why}")
    for key, asked in (
        ("optimizer", config.optimizer in (*PACKAGES, "muon")),
        ("qat", config.qat),
        ("unfrozen_parameters", config.unfrozen_parameters),
    ):
        if asked:
            resolver.problems.append(f"{key}: not supported on XLA: {getattr(config, key)}")
    if args.capture or (args.nnodes or 1) > 1 or _under_torchrun():
        resolver.problems.append("--device xla takes neither --capture nor torchrun or its options")


def _check_backend(config: Config, device: str, problems: list[str]) -> list[str]:
    """Adds a problem if the backend does not load or lacks the recipe. Returns its warnings."""
    if config.backend == "bitproof":  # it has every recipe, and loading it would import torch
        return []
    warnings = []
    try:
        # An unknown device is refused when training starts.
        backend = load_backend(config.backend, device if device in _DEVICES else "cpu")
        warnings = spelling_warnings(config.backend, backend)
        if config.recipe in RECIPES:
            recipe_of(backend, config.recipe)
    except (BadInput, CannotRun, Unsupported) as error:
        problems.append(f"backend: {error}")
    return warnings


def require_packages() -> None:
    """`datasets` is not among them: files of JSON, CSV or text are read without it."""
    if absent := [name for name in ("transformers", "tensorboard") if not find_spec(name)]:
        raise CannotRun(f"training needs {', '.join(absent)}: install bitproof's extra [train]")


def _require_extras(config: Config) -> None:
    """Each of these packages has an extra of its own name."""
    needs = {"optimizer": PACKAGES.get(config.optimizer), "qat": "torchao" if config.qat else None}
    for key, package in needs.items():
        if package and not find_spec(package):
            raise CannotRun(f"{key} needs {package}: install bitproof's extra [{package}]")


def _xla_ranks(args: argparse.Namespace, config: Config, asked: int) -> int:
    """The CPU makes as many XLA devices as it is asked for. A TPU host runs on all of its own."""
    here = devices.count_xla_devices()
    if devices.xla_platform() == "CPU":
        return asked
    devices.require_one_tpu_host()
    for warning in devices.xla_warnings():
        print(f"bitproof: warning: {warning}", file=sys.stderr)
    if asked != here and (asked > 1 or args.num_processes):
        print(f"note: this TPU host runs all of its {here} devices, not {asked}", file=sys.stderr)
    config.dp_shard_size = here
    return here


def _train(
    args: argparse.Namespace, config: Config, cluster: Cluster, per_node: int, resume: Resume | None
) -> None:
    require_packages()
    _require_extras(config)
    if cluster.nnodes == 1 and not _under_torchrun() and os.path.lexists(config.output_dir / LOCK):
        lock(config.output_dir).release()  # rank 0 takes it again; this only refuses sooner
    if args.device == "xla":
        per_node = _xla_ranks(args, config, per_node)  # before transformers imports torch-xla
    for name in ("torchao", "torch.utils._pytree"):  # on import, they warn of GPU libraries
        logging.getLogger(name).setLevel(logging.CRITICAL)
    from bitproof.train import launch
    from bitproof.train.data.samples import prepare
    from bitproof.train.loop import Job
    from bitproof.train.output.identity import identify, require_same_base

    if ":" in args.device:
        raise BadInput("ranks take --device cpu, cuda or xla: choose with CUDA_VISIBLE_DEVICES")
    if args.device == "cuda":
        # Only ranks open a GPU, since it may serve one process at a time.
        devices.require_gpus(1 if _under_torchrun() else per_node)
    elif args.device not in _DEVICES:
        raise BadInput(f"unknown device {args.device!r}: use cpu, cuda or xla")
    launch.quiet()
    os.environ["TOKENIZERS_PARALLELISM"] = "false"  # ranks are forks of this process
    settings = settings_of(config, args.device)
    if resume and resume.started_in_version_1:
        config = migration.from_version_1(config)
    if resume:
        base_model = require_same_base(config, resume)
        data = prepare(config)
    else:  # bad data is refused before a model is downloaded
        data = prepare(config)
        base_model = identify(config)
    try:
        config.output_dir.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=config.output_dir).close()
    except OSError as error:
        raise BadInput(
            f"output_dir: cannot write to {config.output_dir}: {error.strerror}"
        ) from None
    if os.environ.get("RANK", "0") == "0":
        print("\n".join(data.report))
    job = Job(config, settings, data, args.device, base_model, resume, args.capture, args.simulate)
    if _under_torchrun():
        launch.run_rank(job)
    elif args.device == "xla":
        launch.launch_on_xla(job, per_node)
    else:
        launch.launch(job, cluster, per_node)
