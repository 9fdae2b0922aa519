"""preshuffle: text shards in, the exact token batches of a training run out.

The names in `__all__`, here, in `preshuffle.torch` and in `preshuffle.hf`, are public. The other
modules are not.
"""

import importlib
from typing import TYPE_CHECKING, Any

from preshuffle.errors import DataError, PreshuffleError, UsageError

if TYPE_CHECKING:
    from preshuffle.formats.manifest import Manifest
    from preshuffle.formats.verify import verify
    from preshuffle.inspecting.membership import membership
    from preshuffle.loading.dataset import Dataset

__version__ = "0.1.0"
__all__ = [
    "DataError",
    "Dataset",
    "Manifest",
    "PreshuffleError",
    "UsageError",
    "membership",
    "verify",
]

# Loaded on first use, so that `preshuffle --help` need not wait for Arrow.
_HOMES = {
    "Dataset": "loading.dataset",
    "Manifest": "formats.manifest",
    "membership": "inspecting.membership",
    "verify": "formats.verify",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)
