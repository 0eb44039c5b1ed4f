"""The corpora, workloads and recorded fixtures that ship in the wheel."""

from pathlib import Path

DATA = Path(__file__).parent
