"""Reasoning and tool-call formats as data (`catalog.py`), and the incremental parser that interprets them.

The parser is in this package, and not in `toolkit.output`, because format detection runs it on a probe call.
"""
