"""The real engine around a model whose output is scripted."""

import json
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from tokenizers import ByteLevelBPETokenizer

import toolkit as tk
from toolkit.models.synthetic import random_checkpoint
from toolkit.output.records import join_chunks
from toolkit_data import DATA

EXTRACT = json.loads((DATA / "workloads/extract.json").read_text())


@cache
def tiny_tokenizer():
    """A byte-level vocabulary of 600 ids, for tests whose run time depends on the vocabulary size."""
    bpe = ByteLevelBPETokenizer()
    texts = [*EXTRACT["paragraphs"], *['{"name": "a", "tags": ["b", "c"], "ok": true}'] * 50]
    bpe.train_from_iterator(texts, vocab_size=600, special_tokens=["<|end|>"], show_progress=False)
    with TemporaryDirectory() as directory:
        bpe.save(f"{directory}/tokenizer.json")
        Path(directory, "tokenizer_config.json").write_text('{"eos_token": "<|end|>"}')
        return tk.load_tokenizer(directory)


def create_tiny_checkpoint(vocab_size, **config_overrides):
    sizes = {"num_hidden_layers": 2, "hidden_size": 32, "intermediate_size": 48, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    return random_checkpoint(
        "SmolLM2-135M", **sizes | heads | {"vocab_size": vocab_size, "eos_token_id": None} | config_overrides
    )


@cache
def get_token_texts(table):
    """Each id's bytes, or a control token's name; and the id for each of those."""
    texts = [row or table.name(token_id).encode() for token_id, row in enumerate(table.rows)]
    return texts, {text: token_id for token_id, text in enumerate(texts)}


def create_scripted_engine(tokenizer, script, vocab_size=None, **engine_kwargs):
    """`script` is ids, or a text in which a control token's name stands for that token. EOS follows it.

    The model follows the script by bytes, so it continues correctly after forced tokens. Once the output
    differs from the script, EOS has the highest logit.
    """
    tokenizer = tk.load_tokenizer(tokenizer)
    checkpoint = create_tiny_checkpoint(vocab_size or len(tokenizer), **engine_kwargs.pop("config", {}))
    engine = tk.Engine(
        checkpoint, tokenizer=tokenizer, backend="torch", **{"kv_cache_tokens": 8192} | engine_kwargs
    )
    token_texts, id_by_text = get_token_texts(tokenizer.table)
    logits_width = len(engine.table)
    ids = [] if isinstance(script, str) else list(script)
    text = (
        script.encode()
        if isinstance(script, str)
        else b"".join(token_texts[t] for t in ids if t < len(token_texts))
    )

    def build_scripted_logits(output_ids):
        logits = torch.zeros(logits_width)
        logits[tokenizer.eos_ids[0]] = 40
        output = b"".join(token_texts[token_id] for token_id in output_ids)
        remainder = text[len(output) :] if text.startswith(output) else b""
        for length in range(1, min(len(remainder), 40) + 1):
            if remainder[:length] in id_by_text:
                logits[id_by_text[remainder[:length]]] = 50 + 20 * length
        if len(output_ids) < len(ids) and output_ids == ids[: len(output_ids)]:
            logits[ids[len(output_ids)]] = 1000
        return logits

    def replace_logits(scheduler_output, logits):
        rows = [
            build_scripted_logits([*seq.token_ids, *seq.spec_token_ids][seq.prompt_length : position])
            for seq, position in scheduler_output.iter_logits_rows()
        ]
        return torch.stack(rows) if rows else None

    engine.register_forward_hook(replace_logits)
    return engine


def chat_streamed_and_unstreamed(engine, messages, **options):
    """Return the reply and the streamed chunks, after asserting that they match except for tool call ids."""
    reply, chunks = engine.chat(messages, **options), list(engine.stream(messages, **options))

    def get_comparable_fields(reply):
        calls = [(call.name, call.arguments) for call in reply.tool_calls]
        return reply.text, reply.reasoning, calls, reply.token_ids, reply.finish_reason, reply.parsed

    assert get_comparable_fields(join_chunks(chunks)) == get_comparable_fields(reply)
    return reply, chunks
