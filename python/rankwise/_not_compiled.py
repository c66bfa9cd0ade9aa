"""Keeps `torch.compile` out of the methods that PyTorch calls.

Dynamo traces every Python frame below a compiled function, also one that C++ code calls, as DDP's
does. `torch.compiler.disable` would prevent that too, but it imports Dynamo, which is slow, and
adds a wrapper to each call.
"""

from types import FunctionType
from typing import TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

_Class = TypeVar("_Class", bound=type)


def not_compiled(cls: _Class) -> _Class:
    """Dynamo runs the class's own methods, and all that they call, as they are."""
    skip_with_callees = _FrameExecStrategy(_FrameAction.SKIP, _FrameAction.SKIP)
    for member in vars(cls).values():
        function = member.fget if isinstance(member, property) else member
        if isinstance(function, FunctionType):
            set_code_exec_strategy(function.__code__, skip_with_callees)
    return cls
