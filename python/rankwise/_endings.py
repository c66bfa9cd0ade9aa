"""Ends a rank's groups, and tells the peers if an exception is the reason."""

import atexit
import sys
import weakref

from rankwise import _call_site, _store
from rankwise._group import Group

_MAX_REASON_LENGTH = 1000

_groups: "weakref.WeakSet[Group]" = weakref.WeakSet()


def watch(group: Group) -> None:
    _groups.add(group)


def abort(group: Group) -> None:
    _store.keep_pytorchs_server()
    group.abort("the application has aborted it", _call_site.of_caller())


def destroy(group: Group) -> None:
    """This may run in a `finally` block, while an exception is ending the rank."""
    _store.keep_pytorchs_server()
    error = sys.exc_info()[1]
    if error is not None and _is_own_failure(error):
        group.destroy(_reason(error), _call_site.of_exception(error))
    else:
        group.destroy(None, _call_site.of_caller())


@atexit.register
def _abort_after_exception() -> None:
    """Without an exception, the native library closes the groups when the process exits."""
    error = getattr(sys, "last_value", None)
    # At a prompt that is also set for an exception that has not ended the program.
    if error is not None and not hasattr(sys, "ps1") and _is_own_failure(error):
        for group in list(_groups):
            if not group.is_closed:
                group.abort(_reason(error), _call_site.of_exception(error))


def _is_own_failure(error: BaseException) -> bool:
    """A rank that stops because a group has failed must not take the blame for that."""
    if isinstance(error, SystemExit) and not error.code:
        return False
    seen = set()
    cause: BaseException | None = error
    while cause is not None and id(cause) not in seen:
        # An error that passes through a future's callback keeps only its text.
        if isinstance(cause, RuntimeError) and "at fault: rank" in str(cause):
            return False
        seen.add(id(cause))
        cause = cause.__cause__ or cause.__context__
    return True


def _reason(error: BaseException) -> str:
    text = str(error)[:_MAX_REASON_LENGTH].encode(errors="backslashreplace").decode()
    return f"{type(error).__name__}: {text}" if text else type(error).__name__
