"""The one exception of rankwise."""

from collections.abc import Iterable


class Error(RuntimeError):
    """A call has been refused, or a group has failed.

    `kind` is a name such as "Mismatch", "Timeout", "PeerLost" or "InvalidArgument". `ranks` lists
    the global ranks at fault, and is empty if there are none.
    """

    __module__ = "rankwise"

    def __init__(self, message: str, kind: str, ranks: Iterable[int] = ()) -> None:
        self.kind = kind
        self.ranks = list(ranks)
        # Pickling calls the constructor with these again.
        super().__init__(message, kind, self.ranks)

    def __str__(self) -> str:
        text = f"{self.kind}: {self.args[0]}"
        if self.kind == "Timeout" and self.ranks and "in a cycle" not in text:
            text += "\nIf a rank is only slow, give a longer timeout when you make the group."
        return text
