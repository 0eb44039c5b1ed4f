"""Upstream libraries as oracles, and small tokenizers in the formats that no packaged one covers."""

import json
from functools import cache

import tiktoken
from mistral_common.protocol.instruct.request import ChatCompletionRequest
from mistral_common.tokens.tokenizers.base import SpecialTokens
from mistral_common.tokens.tokenizers.mistral import MistralTokenizer
from tiktoken.load import load_tiktoken_bpe
from tokenizers import AddedToken, decoders, models, normalizers, pre_tokenizers, processors
from tokenizers import Tokenizer as ReferenceTokenizer

from tests.tokens.real import get_real_source
from toolkit.tokens.packaged import LLAMA3_PATTERN, get_packaged_file
from toolkit_data import DATA

QWEN3 = json.loads((DATA / "recorded/qwen3_tokenizer.json").read_text(encoding="utf-8"))
TIKTOKEN_FILES = {
    "qwen3": (QWEN3["ranks_file"], QWEN3["regex"]),
    "llama3": ("llama_models/llama3/tokenizer.model", LLAMA3_PATTERN),
}


@cache
def load_tiktoken_encoding(name):
    file, pattern = TIKTOKEN_FILES[name]
    ranks = load_tiktoken_bpe(str(get_packaged_file(file)))
    return tiktoken.Encoding(name, pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


@cache
def load_mistral_tokenizer(name):
    return MistralTokenizer.v3(is_tekken=name == "tekken", is_mm=name == "tekken")


def encode_with_mistral_common(library, messages, tools=None, **settings):
    return library.encode_chat_completion(
        ChatCompletionRequest.from_openai(messages, tools, **settings)
    ).tokens


@cache
def load_transformers_tokenizer(name):
    """Loads tokenizer.json unchanged. AutoTokenizer rebuilds parts of it from its own defaults."""
    from transformers import PreTrainedTokenizerFast

    return PreTrainedTokenizerFast.from_pretrained(get_real_source(name))


def read_template(name):
    return get_packaged_file(f"trl/chat_templates/{name}.jinja").read_text(encoding="utf-8")


@cache
def _read_tekken_spec():
    spec = json.loads(get_packaged_file("mistral_common/data/tekken_240718.json").read_text(encoding="utf-8"))
    return spec["config"], spec["vocab"][:1900]


def write_tekken(directory, version):
    """The first tokens of Tekken, with the control tokens of a later version."""
    config, vocab = _read_tekken_spec()
    names = [token.value for token in SpecialTokens if version >= 13 or "THINK" not in token.value]
    sizes = {"default_vocab_size": 2000, "default_num_special_tokens": 100}
    spec = {
        "config": config | sizes | {"version": f"v{version}"},
        "vocab": vocab,
        "special_tokens": [
            {"rank": i, "token_str": name, "is_control": True} for i, name in enumerate(names)
        ],
    }
    (directory / "tekken.json").write_text(json.dumps(spec), encoding="utf-8")
    return directory / "tekken.json"


def write_byte_fallback(directory, legacy=False):
    """A tokenizer.json like Llama 2's. `legacy` adds the dummy prefix in the normalizer."""
    merges = [("▁", "a"), ("▁a", "b"), ("a", "b"), ("▁", "▁"), ("<", "s"), ("<s", ">")]
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁ab<s>"]
    pieces += [left + right for left, right in merges[:-1]]
    vocab = {piece: token for token, piece in enumerate(pieces)}
    library = ReferenceTokenizer(models.BPE(vocab, merges, unk_token="<unk>", byte_fallback=True))
    if legacy:
        library.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        library.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    decoder_stages = [
        decoders.Replace("▁", " "),
        decoders.ByteFallback(),
        decoders.Fuse(),
        decoders.Strip(" ", 1, 0),
    ]
    library.decoder = decoders.Sequence(decoder_stages)
    library.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    library.add_special_tokens(["<unk>", "<s>", "</s>", AddedToken("<|end|>", rstrip=True, normalized=False)])
    library.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "abba")])
    library.save(str(directory / "tokenizer.json"))
    return library
