"""Every private name of transformers that generation uses, and the library's import."""

import importlib
import inspect
from typing import Any

import torch

library: Any = importlib.import_module("transformers")


def allows_static_cache(model: Any) -> bool:
    """Others, such as GPT-Neo, take the last slot of the cache for the newest token."""
    return bool(model._can_compile_fullgraph)


def cache_argument(model: Any) -> str:
    """What `forward` calls its key-value cache, or "" if it takes none."""
    takes = inspect.signature(model.forward).parameters
    return next((name for name in ("cache", "past_key_values") if name in takes), "")


def default_settings() -> dict[str, Any]:
    """What `generate` uses where neither the caller nor the model has a value."""
    return dict(library.GenerationConfig._get_default_generation_params())


class ExplicitLayer(library.CacheLayerMixin):  # type: ignore[misc]
    """A layer of a static cache for `DecodeTask`. It replaces its tensors, and writes to none."""

    is_compileable = True  # so that the model always builds its masks

    def __init__(
        self, keys: torch.Tensor, values: torch.Tensor, filled: torch.Tensor, slots: torch.Tensor
    ) -> None:
        super().__init__()
        self.keys, self.values, self.is_initialized = keys, values, True
        self._filled, self._slots = filled, slots

    def lazy_initialization(self, *_: object) -> None:
        """The tensors exist already."""

    def update(
        self, keys: torch.Tensor, values: torch.Tensor, *_: object, **__: object
    ) -> tuple[torch.Tensor, torch.Tensor]:
        self.keys = self.keys.index_copy(2, self._slots, keys)
        self.values = self.values.index_copy(2, self._slots, values)
        self._filled = self._filled + keys.shape[2]
        return self.keys, self.values

    def get_mask_sizes(self, *_: object) -> tuple[int, int]:
        return self.get_max_length(), 0

    def get_seq_length(self) -> torch.Tensor:
        return self._filled

    def get_max_length(self) -> int:
        return self.keys.shape[2]

    get_max_cache_shape = get_max_length  # its name in earlier releases
