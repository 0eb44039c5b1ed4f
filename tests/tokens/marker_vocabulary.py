"""A byte vocabulary with the special tokens of every format, whose own tokenizers are not packaged."""

from functools import cache
from tempfile import TemporaryDirectory

from tokenizers import ByteLevelBPETokenizer

from tests.tokens.reference_tokenizers import read_template
from toolkit.tokens import Tokenizer, load_tokenizer
from toolkit.tokens.formats.families import OUTPUT_FORMATS

# A model's markers are control tokens, added tokens with bytes, or no tokens at all.
MARKER_KINDS = ("control", "added", "text")
TURN_TOKENS = [
    *("<s>", "<|im_start|>", "<|start_header_id|>", "<|end_header_id|>", "<|turn>", "<|assistant|>"),
    *("<｜User｜>", "<｜Assistant｜>", "[INST]", "[/INST]", "<|im_middle|>"),
]
MERGED_TEXT = '{"name": "f", "parameters": {"a": ["b"], "c": {}}} <function=f>\n</parameter>\n f(a=1)] '


@cache
def load_marker_vocabulary(marker_kind):
    markers = list(dict.fromkeys(text for family in OUTPUT_FORMATS.values() for text in family.markers))
    eos_texts = [text for family in OUTPUT_FORMATS.values() for text in family.eos_texts]
    special_tokens = [*TURN_TOKENS, *dict.fromkeys(eos_texts), *(markers if marker_kind == "control" else ())]
    library = ByteLevelBPETokenizer()
    library.train_from_iterator([MERGED_TEXT] * 2, special_tokens=special_tokens, show_progress=False)
    library.add_tokens(markers if marker_kind == "added" else [])
    with TemporaryDirectory() as directory:
        library.save(f"{directory}/tokenizer.json")
        return load_tokenizer(directory)


@cache
def create_template_tokenizer(template, marker_kind="control"):
    """`template` is the name of a packaged template, or a template's source."""
    base = load_marker_vocabulary(marker_kind)
    source = template if "{%" in template else read_template(template)
    return Tokenizer(template[:40], base.path, base.codec, {"bos_token": "<s>", "eos_token": "</s>"}, source)
