"""Builds the wheel with maturin, after adding the `rankwise` program and its plugins.

maturin builds one Cargo target. So the others are built here, into the folder that it packs as the
wheel's data. pip then puts the program in `bin`, and the plugins in `lib/rankwise`.
"""

import json
import shutil
import subprocess
from pathlib import Path
from typing import Any

import maturin
from maturin import get_requires_for_build_sdist, get_requires_for_build_wheel

__all__ = [
    "build_sdist",
    "build_wheel",
    "get_requires_for_build_sdist",
    "get_requires_for_build_wheel",
    "prepare_metadata_for_build_wheel",
]

DATA = Path("target/wheel-data")
FOLDERS_BY_FILE = {
    "rankwise": DATA / "scripts",
    "librankwise_cuda_ipc.so": DATA / "data/lib/rankwise",
    "librankwise_ncclx.so": DATA / "data/lib/rankwise",
}


def build_wheel(*args: Any, **kwargs: Any) -> str:
    _empty_data_folder()
    packages = ["-p", "rankwise-cli", "-p", "rankwise-cuda-ipc", "-p", "rankwise-ncclx"]
    subprocess.run(["cargo", "build", "--release", "--locked", *packages], check=True)
    metadata = subprocess.check_output(["cargo", "metadata", "--no-deps", "--format-version=1"])
    built = Path(json.loads(metadata)["target_directory"]) / "release"
    for name, folder in FOLDERS_BY_FILE.items():
        folder.mkdir(parents=True, exist_ok=True)
        shutil.copy(built / name, folder)
    return str(maturin.build_wheel(*args, **kwargs))


def build_sdist(*args: Any, **kwargs: Any) -> str:
    _empty_data_folder()
    return str(maturin.build_sdist(*args, **kwargs))


def prepare_metadata_for_build_wheel(*args: Any, **kwargs: Any) -> str:
    _empty_data_folder()
    return str(maturin.prepare_metadata_for_build_wheel(*args, **kwargs))


def _empty_data_folder() -> None:
    """maturin refuses to do anything if the folder is missing."""
    shutil.rmtree(DATA, ignore_errors=True)
    DATA.mkdir(parents=True)
