"""A transformers model as one side of a comparison."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from inspect import signature
from typing import Any

import psutil
import torch

from toolkit import hub
from toolkit.errors import LoadError, RequestError
from toolkit.instruments.compare.target import (
    NUM_REFERENCE_LOGPROBS,
    ChatPrompt,
    Generation,
    Prompt,
    Sampling,
    Target,
    TopLogprobs,
    encode_prompt,
)
from toolkit.output.parsing import parse_output
from toolkit.tokens import Tokenizer


def load_transformers_model(source: hub.Source, revision: str | None = None) -> Any:
    """Load on the CPU, in fp32 if that takes at most half of the free memory."""
    from transformers import AutoModelForCausalLM
    from transformers.utils import logging

    resolved = hub.resolve_source(source, revision)
    had_progress_bar = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        loaded: Any = AutoModelForCausalLM.from_pretrained(
            str(resolved),
            revision=resolved.commit if isinstance(resolved, hub.Snapshot) else None,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    except Exception as error:  # each format raises a different exception type
        reason = str(error).strip().partition("\n")[0].rstrip(".")
        raise LoadError(f"transformers cannot load {source}: {reason:.200}.") from None
    finally:
        if had_progress_bar:
            logging.enable_progress_bar()
    model, loading_info = loaded
    if missing_names := loading_info["missing_keys"]:  # transformers initializes these randomly
        raise LoadError(f"The checkpoint {source} is incomplete: missing tensor {min(missing_names)}.")
    fits_in_fp32 = 4 * model.num_parameters() < psutil.virtual_memory().available / 2
    is_quantized = getattr(model.config, "quantization_config", None) is not None
    return model.float() if fits_in_fp32 and not is_quantized else model


class TransformersTarget(Target):
    def __init__(self, model: Any, tokenizer: Tokenizer) -> None:
        self.model, self.tokenizer = model, tokenizer
        dtype = str(model.dtype).removeprefix("torch.")
        self.name = f"transformers({model.name_or_path or type(model).__name__}, {dtype})"

    def generate(self, prompt: Prompt | list[int], sampling: Sampling) -> Generation:
        prompt_ids = encode_prompt(self.tokenizer, prompt)
        input_ids = self._to_tensor(prompt_ids, sampling.max_tokens)
        options: dict[str, Any] = {"do_sample": False}
        if sampling.temperature:
            options = {"do_sample": True, "temperature": sampling.temperature, "top_k": 0, "top_p": 1.0}
            options["min_p"] = 0.0
        with self._disable_training(), torch.random.fork_rng():
            torch.manual_seed(sampling.seed)
            output = self.model.generate(
                input_ids,
                attention_mask=torch.ones_like(input_ids),
                max_new_tokens=sampling.max_tokens,
                num_beams=1,
                repetition_penalty=1.0,
                pad_token_id=0,
                output_logits=True,
                return_dict_in_generate=True,
                **options,
            )
        ids = output.sequences[0, len(prompt_ids) :].tolist()
        is_truncated = len(ids) == sampling.max_tokens and ids[-1] not in self.tokenizer.eos_ids
        rows = self.tokenizer.table.pad_to_width(max(ids) + 1).rows
        text, reasoning, calls = b"".join(rows[token_id] for token_id in ids).decode(errors="replace"), "", []
        if isinstance(prompt, ChatPrompt) and max(ids) < len(self.tokenizer):
            reply = parse_output(
                ids,
                tokenizer=self.tokenizer,
                tools=prompt.tools,
                prompt=prompt_ids,
                finish_reason="length" if is_truncated else "stop",
            )
            text, reasoning = reply.text, reply.reasoning
            calls = [(call.name, call.arguments) for call in reply.tool_calls]
        return Generation(
            text,
            reasoning,
            calls,
            is_truncated=is_truncated,
            prompt_ids=prompt_ids,
            token_ids=ids,
            top_logprobs=_select_top_logprobs(torch.cat(output.logits), ids),
        )

    def score(self, ids: Sequence[int], positions: Sequence[int]) -> list[TopLogprobs]:
        if not positions:
            return []
        input_ids = self._to_tensor(ids[: max(positions)])
        indices = torch.tensor(positions, device=self.model.device) - 1
        with self._disable_training():
            if "logits_to_keep" in signature(self.model.forward).parameters:
                logits = self.model(input_ids, use_cache=False, logits_to_keep=indices).logits[0]
            else:
                logits = self.model(input_ids, use_cache=False).logits[0, indices]
        return _select_top_logprobs(logits, [ids[position] for position in positions])

    def _to_tensor(self, ids: Sequence[int], num_new_tokens: int = 0) -> torch.Tensor:
        config = self.model.config.get_text_config()
        max_length = getattr(config, "max_position_embeddings", None)
        if max_length and len(ids) + num_new_tokens > max_length:
            raise RequestError(
                f"A sequence has {len(ids) + num_new_tokens:,} tokens, but {self.name} takes {max_length:,}."
            )
        if max(ids) >= config.vocab_size:
            raise RequestError(f"{self.name} has no token id {max(ids)}; its tokenizer is another model's.")
        return torch.tensor([ids], device=self.model.device)

    @contextmanager
    def _disable_training(self) -> Iterator[None]:
        """Dropout would add noise. The caller's model keeps its mode."""
        training_modules = [module for module in self.model.modules() if module.training]
        self.model.eval()
        try:
            with torch.no_grad():
                yield
        finally:
            for module in training_modules:
                module.training = True


def load_modifiable_target(target: Target) -> TransformersTarget | None:
    """The target's weights in transformers, on which other settings can be tested."""
    if isinstance(target, TransformersTarget):
        return target
    model = target.load_weights()
    return None if model is None else TransformersTarget(model, target.tokenizer)


def _select_top_logprobs(logits: torch.Tensor, token_ids: Sequence[int]) -> list[TopLogprobs]:
    """Each row's top logprobs, and the logprob of its token."""
    logprobs = logits.float().log_softmax(-1)
    top_ids = logprobs.topk(min(NUM_REFERENCE_LOGPROBS, logprobs.shape[-1])).indices
    ids = torch.cat([top_ids, torch.tensor(token_ids, device=logits.device)[:, None]], dim=1)
    rows = zip(ids.tolist(), logprobs.gather(1, ids).tolist(), strict=True)
    return [dict(zip(row_ids, values, strict=True)) for row_ids, values in rows]
