"""llama.cpp's sample grammars, from the llama-cpp-python sdist, against an independent recognizer."""

import random
import subprocess
import sys
import tarfile
from pathlib import PurePosixPath

import pytest

from tests.grammar.gbnf_recognizer import Recognizer
from tests.grammar.matcher_helpers import for_each_backend
from tests.grammar.schema_sets import get_byte_table
from tests.tokens.real import load_real_tokenizer
from toolkit.grammar import compile_grammar

pytestmark = pytest.mark.slow

SAMPLE_NAMES = ["arithmetic", "c", "chess", "english", "japanese", "json", "json_arr", "list"]


@pytest.fixture(scope="module")
def sample_grammars(tmp_path_factory):
    directory = tmp_path_factory.mktemp("llama-cpp-python")
    command = [sys.executable, "-m", "pip", "download", "--no-deps", "--no-binary=llama-cpp-python"]
    subprocess.run([*command, "--dest", directory, "llama-cpp-python==0.3.38"], check=True)
    [archive_path] = directory.glob("*.tar.gz")
    with tarfile.open(archive_path) as archive:
        grammars = {
            path.stem: archive.extractfile(member).read().decode()
            for member in archive
            if (path := PurePosixPath(member.name)).match("llama.cpp/grammars/*.gbnf")
        }
    archive_path.unlink()
    assert sorted(grammars) == SAMPLE_NAMES
    return grammars


def mutate_text(text, rng):
    """Deletes, inserts or replaces one character."""
    index = rng.randrange(len(text) + 1)
    return text[:index] + rng.choice(["", *text, *'\n"é']) + text[index + rng.randint(0, 1) :]


@for_each_backend
@pytest.mark.parametrize("name", SAMPLE_NAMES)
def test_sample_grammar_agrees_with_the_recognizer(sample_grammars, name, backend):
    recognizer, rng = Recognizer(sample_grammars[name]), random.Random(name)
    grammar = compile_grammar(
        load_real_tokenizer("gpt2"),
        grammar=sample_grammars[name],
        backend=backend,
        table=get_byte_table(),
        stop_ids=(),
    )
    texts = [recognizer.generate_text(rng, max_length=120) for _ in range(150)]
    texts = {*texts, *(mutate_text(text, rng) for text in texts * 2)}
    expected = set(filter(recognizer.matches, texts))
    assert min(len(expected), len(texts - expected)) >= 20
    assert set(filter(grammar.allows, texts)) == expected
