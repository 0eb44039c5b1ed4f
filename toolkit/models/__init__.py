"""Configs, checkpoint formats, shared layers, and the model families that compose them."""

from toolkit.models.checkpoint import Checkpoint, open_checkpoint
from toolkit.models.config import ModelConfig
from toolkit.models.errors import UnsupportedModelError
from toolkit.models.kv_cache_spec import KVCacheGroup, KVCacheSpec
from toolkit.models.loader import load_model
from toolkit.models.model import Model
from toolkit.models.registry import get_kv_cache_groups

__all__ = [
    "Checkpoint",
    "KVCacheGroup",
    "KVCacheSpec",
    "Model",
    "ModelConfig",
    "UnsupportedModelError",
    "get_kv_cache_groups",
    "load_model",
    "open_checkpoint",
]
