"""What the fork server of `processes` imports once."""

from importlib import import_module

from metric_broker.kernels.decorators import cache_miss_handlers
from metric_broker.kernels.precompile import compile_in_workers

cache_miss_handlers.append(compile_in_workers)
for module in ("metric_broker.cli.main", "metric_broker.server.runtime"):
    import_module(module)
