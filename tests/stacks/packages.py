"""Installs the pinned training stacks into pytest's cache, and gives a path with some of them."""

import os
import subprocess
import sys
import zlib
from pathlib import Path

from filelock import FileLock

HERE = Path(__file__).parent
SETTINGS = {
    "AXOLOTL_DO_NOT_TRACK": "1",
    "DS_ACCELERATOR": "cpu",
    "GLOO_SOCKET_IFNAME": "lo",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "HF_HUB_OFFLINE": "1",
    "OMP_NUM_THREADS": "1",
    "WANDB_MODE": "disabled",
}


def environment(cache, *files):
    folders = [HERE, *(_installed(cache, HERE / file) for file in files)]
    return os.environ | SETTINGS | {"PYTHONPATH": os.pathsep.join(map(str, folders))}


def _installed(cache, file):
    folder = cache / f"{file.stem}-{zlib.crc32(file.read_bytes()):08x}"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            options = "--quiet", "--no-deps", "--upgrade", "--target", folder.with_suffix(".new")
            subprocess.run(
                [sys.executable, "-m", "pip", "install", *options, "-r", file], check=True
            )
            folder.with_suffix(".new").rename(folder)
    return folder
