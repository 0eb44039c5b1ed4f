"""Runs any causal language model of transformers with the library's own modules."""
