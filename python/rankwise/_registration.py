"""The entry points through which PyTorch finds the backend."""

from typing import Any

NAME = "rankwise"


def register() -> None:
    import torch.distributed as dist

    dist.Backend.register_backend(NAME, _create, extended_api=True, devices=["cpu", "cuda"])


def register_if_needed() -> None:
    """Runs within `import torch`, which any exception from here would break."""
    try:
        import torch.distributed as dist

        if dist.is_available() and not hasattr(dist.Backend, "_ensure_backend_registered"):
            register()
            plugins = dist.Backend._plugins
            dist.Backend._plugins = _WithUnlistedPlugin(plugins, plugins.pop(NAME.upper()))
    except Exception as error:
        import logging

        logging.getLogger(NAME).warning("the backend %r is not registered: %r", NAME, error)


class _WithUnlistedPlugin(dict[str, Any]):
    """PyTorch's table of plugins, in which ours is found by name but not listed.

    Up to 2.13, PyTorch gives a group such as "cpu:gloo" no default backend if any plugin is listed.
    Being installed must not change a job that does not use rankwise.
    """

    def __init__(self, listed: dict[str, Any], ours: Any) -> None:
        super().__init__(listed)
        self._unlisted = {NAME.upper(): ours}

    def __contains__(self, name: object) -> bool:
        return name in self._unlisted or super().__contains__(name)

    def __missing__(self, name: str) -> Any:
        return self._unlisted[name]


def _create(request: Any, options: object) -> Any:
    from rankwise._creation import create

    return create(request, options)
