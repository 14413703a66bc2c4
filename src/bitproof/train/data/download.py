"""Copies a file at a URL to a temporary one, so that it is read exactly as a local file is."""

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.request import urlopen

from bitproof.errors import BadInput, brief
from bitproof.train.data.locations import without_secrets

_SILENCE = 60  # seconds to wait for a server that sends nothing


@contextmanager
def downloaded(url: str) -> Iterator[Path]:
    """The file, decompressed if its name says so. `s3://` and the like go through fsspec."""
    import fsspec

    with tempfile.TemporaryDirectory(prefix="bitproof-") as folder:
        file = Path(folder, "download")
        web = url.startswith(("http://", "https://"))  # for these, fsspec would need aiohttp
        compression = fsspec.utils.infer_compression(url.partition("?")[0])
        try:
            with urlopen(url, timeout=_SILENCE) if web else fsspec.open(url) as remote:
                with file.open("wb") as local:
                    shutil.copyfileobj(
                        fsspec.compression.compr[compression](remote, mode="r"), local
                    )
                if web and remote.length:
                    raise ConnectionError(f"it ended {remote.length} bytes early")
        except Exception as error:
            shown = without_secrets(url)
            raise BadInput(
                f"cannot load data set {shown}: {brief(error).replace(url, shown)}"
            ) from None
        yield file
