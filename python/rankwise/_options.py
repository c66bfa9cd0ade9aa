"""What an application can pass as `pg_options`."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class Options:
    """Selects a group's backends, with strings such as "tcp" or "nccl:/opt/x/libnccl.so.2".

    They override `RANKWISE_CPU_BACKEND`, `RANKWISE_CUDA_BACKEND` and `RANKWISE_BACKEND`.
    """

    cpu_backend: str | None = None
    cuda_backend: str | None = None
