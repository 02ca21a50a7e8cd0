"""Makes `attn_implementation="tsfast"` known to transformers, without importing it or torch."""

import importlib.util
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

IMPLEMENTATION = "tsfast"
_HOST, _MASKS = "transformers.modeling_utils", "transformers.masking_utils"


def _attention(*args: Any, **options: Any) -> Any:
    from .adapters.hugging_face import attention

    return attention(*args, **options)


def _register(host: ModuleType) -> None:
    if importlib.util.find_spec(_MASKS) is None:  # a version from before these registries
        return
    masks = importlib.import_module(_MASKS)
    host.AttentionInterface.register(IMPLEMENTATION, _attention)
    # With no function for masks, transformers would drop them. Every model handles eager's.
    masks.AttentionMaskInterface.register(IMPLEMENTATION, masks.eager_mask)


class _Watcher:
    """An entry of `sys.meta_path` that finds nothing itself, and sees the host being imported."""

    searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != _HOST or self.searching:
            return None
        self.searching = True
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self.searching = False
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_register(module: ModuleType) -> None:
            execute(module)
            if module.__name__ == _HOST:  # a loader may serve several modules
                _register(module)

        spec.loader.exec_module = execute_and_register  # type: ignore[method-assign]
        return spec


def register_with_transformers() -> None:
    """Now if it is imported, and otherwise when it is."""
    if _HOST in sys.modules:
        _register(sys.modules[_HOST])
    else:
        sys.meta_path.insert(0, _Watcher())
