"""Stores the tuner's choices in Triton's cache directory, in one file for each kind of GPU."""

import hashlib
import json
import os
import warnings
from pathlib import Path
from typing import Any

import torch
import triton

from toolkit_kernels.gpu.device import Device
from toolkit_kernels.gpu.matmul_selection import TuningKey

FORMAT_VERSION = 1
_SOURCE_FILES = ("matmul_kernel.py", "matmul_configs.py", "fp8.py")


class TuningCache:
    """`entries` maps `format_key`'s results to configs as JSON. A reader must validate them."""

    def __init__(self, device: Device, dtype: torch.dtype, batch_invariant: bool) -> None:
        sources = [Path(__file__).with_name(name).read_bytes() for name in _SOURCE_FILES]
        identity = device.name, device.num_sms, torch.__version__, triton.__version__, dtype, batch_invariant
        digest = hashlib.sha256(repr((identity, sources)).encode()).hexdigest()[:16]
        self.path = Path(triton.knobs.cache.dir, f"tokenglass-matmul-{digest}.json")
        self.entries = self._read_entries()

    def save(self) -> None:
        """Keeps the entries that another process has added in the meantime."""
        content = {"version": FORMAT_VERSION, "configs": self._read_entries() | self.entries}
        temporary_path = self.path.with_suffix(f".{os.getpid()}.tmp")
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            temporary_path.write_text(json.dumps(content, indent=1), encoding="utf-8")
            temporary_path.replace(self.path)
        except OSError as error:
            warnings.warn(f"Cannot write {self.path}, so the next start tunes again: {error}", stacklevel=2)

    def _read_entries(self) -> dict[str, Any]:
        try:
            content = json.loads(self.path.read_bytes())
        except (OSError, ValueError):
            return {}
        match content:
            case {"version": version, "configs": dict(configs)} if version == FORMAT_VERSION:
                return configs
        return {}


def format_key(key: TuningKey) -> str:
    problem, bucket = key
    return " ".join(map(str, (*problem, bucket)))
