"""Real tokenizers by short name, each loaded once."""

from functools import cache

from tests.support import SMOLLM2
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.packaged import PACKAGED_TOKENIZERS, packaged_folder, packaged_tokenizer

LOSSLESS_TOKENIZERS = ("tekken", "sentencepiece", "qwen3", "llama3", "smollm2", "gpt2")
LOSSY_TOKENIZERS = ("t5", "bert", "xlm-roberta")
HUB_IDS = {
    "smollm2": SMOLLM2,
    "gpt2": "openai-community/gpt2",
    "t5": "google-t5/t5-small",
    "bert": "google-bert/bert-base-uncased",
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
}


def get_real_source(name):
    """The directory or hub id."""
    return str(packaged_folder(name)) if name in PACKAGED_TOKENIZERS else HUB_IDS[name]


@cache
def load_real_tokenizer(name):
    return packaged_tokenizer(name) if name in PACKAGED_TOKENIZERS else load_tokenizer(HUB_IDS[name])


def load_with_template(name, template):
    """A real vocabulary under another chat template, without loading it again."""
    base = load_real_tokenizer(name)
    return Tokenizer(name, base.path, base.codec, base.token_names, template)
