import subprocess
import sys

import pytest

PROGRAM = """
import sys
import toolkit as tk

tk.inspect_response, tk.probe
tokenizer = tk.load_tokenizer("openai-community/gpt2")
tk.compile_grammar(tokenizer, json_schema={"type": "string", "format": "uri"})
assert "jsonschema" in sys.modules and "rfc3987_syntax" not in sys.modules

from jsonschema import Draft202012Validator

checker = Draft202012Validator.FORMAT_CHECKER
assert checker.conforms("http://example.com/\\u00e9", "iri") and not checker.conforms("no scheme", "iri")
assert sys.modules["rfc3987_syntax"].__file__
"""


def test_rfc3987_syntax_is_imported_only_when_an_iri_is_checked():
    pytest.importorskip("rfc3987_syntax")
    subprocess.run([sys.executable, "-c", PROGRAM], check=True)
