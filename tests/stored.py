"""The files that tests read. Folders of many files are kept as archives, and unpacked at their first use."""

import contextlib
import hashlib
import tarfile
import tempfile
from pathlib import Path

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data"


def unpacked(name):
    """The contents of ``data/NAME.tar.xz``, in a folder that all processes share."""
    archive = DATA / f"{name}.tar.xz"
    folder = ROOT / "build" / "test-data" / hashlib.sha256(archive.read_bytes()).hexdigest()[:16]
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch, tarfile.open(archive) as contents:
            contents.extractall(Path(scratch, name), filter="data")
            with contextlib.suppress(OSError):  # another process was faster
                Path(scratch, name).rename(folder)
    return folder
