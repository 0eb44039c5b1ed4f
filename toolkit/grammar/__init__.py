"""Structured output: llguidance and xgrammar behind one interface, both reading the same token table."""

from toolkit.grammar.constraint import Grammar, compile_grammar

__all__ = ["Grammar", "compile_grammar"]
