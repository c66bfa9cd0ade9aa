"""Picks the backend for each kind of device, from the options and the environment."""

import functools
import importlib.metadata
import os
from dataclasses import dataclass
from pathlib import Path

from rankwise import _native
from rankwise._error import Error
from rankwise._options import Options


@dataclass(frozen=True)
class Selection:
    """`None` stands for the default."""

    cpu: _native.Backend | None = None
    cuda: _native.Backend | None = None


def of_options(options: Options) -> Selection:
    return Selection(
        cpu=_open_for("host", "cpu_backend", options.cpu_backend),
        cuda=_open_for("cuda", "cuda_backend", options.cuda_backend),
    )


def of_options_and_environment(options: Options) -> Selection:
    given = of_options(options)
    cpu = given.cpu or _open_for("host", "RANKWISE_CPU_BACKEND", _variable("RANKWISE_CPU_BACKEND"))
    cuda = given.cuda or _open_for(
        "cuda", "RANKWISE_CUDA_BACKEND", _variable("RANKWISE_CUDA_BACKEND")
    )
    general = _variable("RANKWISE_BACKEND")
    if general is None or (cpu and cuda):
        return Selection(cpu, cuda)
    backend = open_backend(general, "RANKWISE_BACKEND")
    if backend.device_kind == "host":
        return Selection(cpu or backend, cuda)
    if backend.device_kind == "cuda":
        return Selection(cpu, cuda or backend)
    raise Error(
        f"RANKWISE_BACKEND: {backend.name} works on {backend.device_kind} memory, but tensors must "
        "be on the CPU or a CUDA GPU",
        "InvalidConfig",
    )


def open_backend(selection: str, source: str) -> _native.Backend:
    """`source` says in an error who has asked for it."""
    _point_to_installed_plugins()
    try:
        return _native.Backend(selection)
    except Error as error:
        raise Error(f"{source}: {error.args[0]}", error.kind) from None


def _open_for(device_kind: str, source: str, selection: str | None) -> _native.Backend | None:
    if selection is None:
        return None
    backend = open_backend(selection, source)
    if backend.device_kind != device_kind:
        raise Error(
            f"{source}: {backend.name} works on {backend.device_kind} memory, not on {device_kind} "
            "memory; name it for the other kind of device",
            "InvalidConfig",
        )
    return backend


def _variable(name: str) -> str | None:
    return os.environ.get(name, "").strip() or None


@functools.cache
def _point_to_installed_plugins() -> None:
    """Does what `rankwise run` does, so that the wheel's plugins are found under any launcher."""
    for file in importlib.metadata.files("rankwise") or []:
        if file.parts[-2:] == ("bin", "rankwise"):
            folder = Path(file.locate()).parent.resolve()
            os.environ.setdefault("RANKWISE_INSTALL_DIR", str(folder))
