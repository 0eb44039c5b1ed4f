"""Writes Lark grammars for both backends: tool calls, objects with keys in any order, and structural tags.

These rules only compose. The backend still compiles each JSON string and number, and each JSON value that
needs no reordering, from its schema.
"""
