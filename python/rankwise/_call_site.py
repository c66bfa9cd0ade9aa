"""Finds the line of the application that a call comes from."""

import contextlib
import functools
import os
import sys
import threading
import traceback
from types import FrameType
from typing import NamedTuple

import torch
from typing_extensions import deprecated

from rankwise._error import Error

_LIBRARY_PREFIXES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(__file__) + os.sep,
    contextlib.__file__,
    # This wraps the functions that PyTorch has deprecated. Its file depends on the Python version.
    deprecated.__call__.__code__.co_filename,
    # The code that torch.fx generates.
    "<eval_with_key>",
)


class CallSite(NamedTuple):
    file: str
    line: int


_UNKNOWN = CallSite("<unknown>", 0)


@functools.cache
def _is_library(file: str) -> bool:
    return file.startswith(_LIBRARY_PREFIXES) or "torchinductor_" in file


def _nearest_in_application(frame: FrameType | None) -> CallSite | None:
    while frame is not None:
        file = frame.f_code.co_filename
        if not _is_library(file):
            return CallSite(file, frame.f_lineno or 0)
        frame = frame.f_back
    return None


def of_caller() -> CallSite:
    # On a GPU the backward pass runs on a thread of PyTorch's, while the main thread waits for it.
    return (
        _nearest_in_application(sys._getframe(1))
        or _nearest_in_application(sys._current_frames().get(threading.main_thread().ident or 0))
        or _UNKNOWN
    )


def of_exception(error: BaseException) -> CallSite:
    for frame, line in reversed(list(traceback.walk_tb(error.__traceback__))):
        if not _is_library(frame.f_code.co_filename):
            return CallSite(frame.f_code.co_filename, line or 0)
    return _UNKNOWN


def refusal(message: str, kind: str = "InvalidArgument") -> Error:
    """The error for a call that is not made. The group stays usable."""
    site = of_caller()
    return Error(f"the call at {site.file}:{site.line}: {message}", kind)
