"""Tokenizers, the id-to-bytes table and chat templates. This package does not import torch."""

from toolkit.tokens.loading import load_tokenizer
from toolkit.tokens.tokenizer import Tokenizer

__all__ = ["Tokenizer", "load_tokenizer"]
