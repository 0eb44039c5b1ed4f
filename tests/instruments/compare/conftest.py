"""A small random model whose outputs are ASCII, saved by transformers."""

import json

import pytest
import torch
from tokenizers import ByteLevelBPETokenizer
from transformers import LlamaConfig, LlamaForCausalLM

import toolkit as tk
from tests.engine.scripted import EXTRACT

TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}assistant:"
)


@pytest.fixture(scope="package")
def model_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("model")
    bpe = ByteLevelBPETokenizer()
    texts = [*EXTRACT["paragraphs"], *["It's 1234567."] * 50]
    bpe.train_from_iterator(texts, vocab_size=600, special_tokens=["<s>", "</s>"], show_progress=False)
    bpe.save(str(directory / "tokenizer.json"))
    tokenizer_config = {"bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    config = LlamaConfig(
        vocab_size=600,
        hidden_size=64,
        intermediate_size=64,
        num_hidden_layers=2,
        num_attention_heads=4,
        initializer_range=0.15,
        bos_token_id=0,
        eos_token_id=1,
    )
    with torch.random.fork_rng():
        torch.manual_seed(0)
        model = LlamaForCausalLM(config).requires_grad_(False)
    # Only whole words are likely, so that the text determines the tokens, as it does for a trained model.
    tokenizer = tk.load_tokenizer(directory)
    for token_id, row in enumerate(tokenizer.table.rows):
        model.lm_head.weight[token_id] *= 4 * (row[:1] == b" " and row[1:].isalpha())
    model.bfloat16().float().save_pretrained(directory)
    return directory


@pytest.fixture(scope="package")
def tiny_model(model_directory):
    return LlamaForCausalLM.from_pretrained(model_directory)


@pytest.fixture(scope="package")
def tiny_engine(model_directory):
    with tk.Engine(model_directory, backend="torch", kv_cache_tokens=4096, max_model_len=1024) as engine:
        yield engine
