"""A request's options (vLLM's `SamplingParams`). An option is applied or rejected, never ignored."""

from collections.abc import Callable, Mapping, Sequence
from typing import Annotated, Any, Literal, Self, TypedDict

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from toolkit.engine.tool_choice import resolve_allowed_tools
from toolkit.errors import RequestError, suggest_name

MAX_SEQUENCES_PER_REQUEST = 128
MAX_LOGPROBS = 20
MAX_BAD_WORDS = 1024
_STOPPING_OPTIONS = ("max_tokens", "min_tokens", "stop")

TokenId = Annotated[int, Field(ge=0)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
BadWord = Annotated[str, Field(max_length=256, pattern=r"\S")]
# (output token ids, logits) -> logits. Both are torch tensors of [vocabulary]; this module imports no torch.
LogitsProcessor = Callable[[list[int], Any], Any]


class SamplingKwargs(TypedDict, total=False):
    """The fields of `Options` that name no constraint and no tool, as keyword arguments."""

    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    logits_processors: Sequence[LogitsProcessor] | None
    seed: int | None
    truncate_prompt_tokens: int | None
    token_healing: bool | None
    add_special_tokens: bool | None
    skip_special_tokens: bool | None
    max_tokens: int | None
    min_tokens: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    include_stop_str_in_output: bool | None
    ignore_eos: bool | None
    logprobs: int | None
    prompt_logprobs: int | None
    logprobs_mode: Literal["raw", "processed"] | None
    hidden_states: Sequence[int] | None
    fast_forward: bool | None
    reasoning_parser: Literal["auto", "think", "none"] | None
    thinking_budget: int | None
    chat_template_kwargs: Mapping[str, Any] | None


class OptionKwargs(SamplingKwargs, total=False):
    """The fields of `Options` as keyword arguments, except `n`, on which return types depend."""

    json_schema: Any
    choices: Sequence[str] | None
    regex: str | None
    grammar: str | None
    structural_tag: str | Mapping[str, Any] | None
    strict: bool | None
    grammar_backend: Literal["llguidance", "xgrammar"] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: Literal["none", "auto", "required"] | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


class Options(BaseModel):
    """The options of one request, which the methods of `Engine` take as keyword arguments.

    An unknown or unsupported option raises `RequestError`. Passing None is the same as omitting an option.
    `temperature`, `top_k`, `top_p`, `min_p`, `repetition_penalty`, `max_tokens`, `min_tokens` and `stop` take
    their defaults from the model's `generation_config.json`, if it sets them. A request may have one
    constraint: `json_schema`, `choices`, `regex`, `grammar` or `structural_tag`.

    Attributes:
        temperature: From 0, which is greedy, to 100. It is 1 if the model sets no default.
        top_k: Sample from this many of the most probable tokens. 0 and -1 disable it. `top_k`, `top_p` and
            `min_p` apply in that order, after the grammar bitmask and the temperature, and keep ties.
        top_p: Sample from the most probable tokens whose probabilities add up to this value.
        min_p: Drop tokens whose probability is below this fraction of the highest probability.
        repetition_penalty: Divides the positive logits, and multiplies the negative logits, of tokens in the
            prompt or the reply. From 0.01 to 100.
        presence_penalty: Subtracted from the logit of each token that is in the reply. From -2 to 2.
        frequency_penalty: Subtracted once for each occurrence of a token in the reply. From -2 to 2.
        logit_bias: Maps token ids to a value from -100 to 100 that is added to their logits.
        bad_words: Up to 1,024 words to ban. No sequence of tokens can spell one, with or without a
            leading space. Matching is case-sensitive, and "Paris" does not ban a token such as "Parisian".
        allowed_token_ids: Sample only these ids. Include EOS if the reply may end.
        logits_processors: Functions `f(output_token_ids, logits) -> logits`, called in order for each token.
        seed: The seed of the sampling noise. Without it, each request gets a random seed.
        n: The number of replies to the prompt, up to 128.
        truncate_prompt_tokens: Keep only this many tokens from the end of the prompt. -1 keeps as many as fit
            in the context together with `max_tokens`.
        token_healing: Whether to remove the prompt's last tokens and generate their bytes again, for a prompt
            that ends with a space or inside a word.
        add_special_tokens: False omits the BOS that the tokenizer adds to a raw prompt. True adds it to a
            chat too.
        max_tokens: The maximum number of tokens to generate. Without a default from the model, it is the rest
            of the context. 0 only computes the prompt.
        min_tokens: No stop id or stop string ends the reply before this many tokens. A finished constraint
            still does.
        stop: A string that ends the reply, or a list of up to 64. Each may have 1,024 characters.
        stop_token_ids: Up to 1,024 ids that end the reply as EOS does.
        include_stop_str_in_output: Whether to keep the matched stop string in the text.
        ignore_eos: Whether to continue past EOS. It is rejected with a constraint, tools or a thinking
            budget.
        skip_special_tokens: False writes the names of control tokens into the text.
        logprobs: Report each output token's logprob, with this many top logprobs (0 to 20).
        prompt_logprobs: Like `logprobs`, for the prompt's tokens. These logprobs are always raw.
        logprobs_mode: "raw" reports the model's distribution, before the grammar bitmask and the temperature.
            "processed" reports the distribution that was sampled, without masked tokens.
        hidden_states: The indices of the hidden states to return, as in transformers' `output_hidden_states`.
        json_schema: Constrain the reply to a JSON schema: a dict, JSON text, or a Pydantic model or type.
        choices: Constrain the reply to one of these strings.
        regex: Constrain the whole reply to a regular expression.
        grammar: Constrain the reply to a GBNF or Lark grammar.
        structural_tag: Constrain the tagged parts of a free text. It is a dict or JSON text.
        strict: Whether to reject a schema with keywords that the bitmask cannot enforce. Otherwise only the
            validator checks those keywords.
        grammar_backend: "llguidance" or "xgrammar".
        fast_forward: Whether to use jump-forward decoding, which appends the tokens that a constraint forces
            without sampling them, so biases and penalties do not affect them. `bad_words`,
            `allowed_token_ids` and `logits_processors` disable it.
        reasoning_parser: "auto" follows the tokenizer and chat template, "think" looks for `<think>` on any
            model, and "none" leaves the tags in the text. A raw prompt without a `thinking_budget` defaults
            to "none".
        thinking_budget: The number of reasoning tokens after which the reasoning block is closed. It has no
            effect on a reply that cannot reason.
        tools: Tool definitions in OpenAI's format, for a chat.
        tool_choice: "auto", "none", "required", or a dict that names tools, as in OpenAI's API.
        parallel_tool_calls: Whether a reply may have several tool calls.
        chat_template_kwargs: Variables for the chat template, such as `enable_thinking` or
            `continue_final_message`.

    Example:
        engine.chat("Name a colour.", temperature=0, max_tokens=8, logprobs=5)
    """

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    # Sampling
    temperature: float | None = Field(default=None, ge=0, le=100)
    top_k: int | None = Field(default=None, ge=-1)
    top_p: float | None = Field(default=None, gt=0, le=1)
    min_p: float | None = Field(default=None, ge=0, le=1)
    repetition_penalty: float | None = Field(default=None, ge=0.01, le=100)
    presence_penalty: float = Field(default=0, ge=-2, le=2)
    frequency_penalty: float = Field(default=0, ge=-2, le=2)
    logit_bias: dict[TokenId, Annotated[float, Field(ge=-100, le=100)]] = {}
    bad_words: tuple[BadWord, ...] = Field(default=(), max_length=MAX_BAD_WORDS)
    allowed_token_ids: tuple[TokenId, ...] | None = Field(default=None, min_length=1)
    logits_processors: tuple[LogitsProcessor, ...] = ()
    seed: int | None = Field(default=None, ge=-(2**63), lt=2**64)
    n: int = Field(default=1, ge=1, le=MAX_SEQUENCES_PER_REQUEST)

    # The prompt
    truncate_prompt_tokens: int | None = Field(default=None, ge=-1)
    token_healing: bool = False
    add_special_tokens: bool | None = None

    # Stopping
    max_tokens: int | None = Field(default=None, ge=0)
    min_tokens: int = Field(default=0, ge=0)
    stop: tuple[StopString, ...] = Field(default=(), max_length=64)
    stop_token_ids: tuple[TokenId, ...] = Field(default=(), max_length=1024)
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    skip_special_tokens: bool = True

    # The number of top logprobs to report beside each token's own
    logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    prompt_logprobs: int | None = Field(default=None, ge=0, le=MAX_LOGPROBS)
    logprobs_mode: Literal["raw", "processed"] = "raw"
    hidden_states: tuple[int, ...] = ()

    # Constraints: at most one of the first five
    json_schema: Any = None
    choices: list[str] | None = None
    regex: str | None = None
    grammar: str | None = None
    structural_tag: str | dict[str, Any] | None = None
    strict: bool = False
    grammar_backend: Literal["llguidance", "xgrammar"] = "llguidance"
    fast_forward: bool = True

    # Reasoning
    reasoning_parser: Literal["auto", "think", "none"] = "auto"
    thinking_budget: int | None = Field(default=None, ge=0)

    # Chats only; tools have OpenAI's shapes
    tools: list[dict[str, Any]] | None = None
    tool_choice: Literal["none", "auto", "required"] | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: dict[str, Any] = {}

    @property
    def constrained(self) -> bool:
        constraints = (self.json_schema, self.choices, self.regex, self.grammar, self.structural_tag)
        return any(constraint is not None for constraint in constraints)

    @property
    def filters_logits(self) -> bool:
        """Whether every output token must be sampled, because a forced one would bypass an option."""
        return bool(self.bad_words or self.allowed_token_ids or self.logits_processors)

    @property
    def must_call(self) -> bool:
        return resolve_allowed_tools(self.tools, self.tool_choice)[1] not in ("auto", "none")

    def apply_stopping_defaults(self, defaults: Mapping[str, Any], remaining_tokens: int) -> Self:
        """Adds the model's length limits and stop strings, adjusted so that they never invalidate a request.

        `remaining_tokens` is the part of the context that the prompt leaves.
        """
        explicit = self.model_fields_set
        update = {
            name: defaults[name] for name in _STOPPING_OPTIONS if name in defaults and name not in explicit
        }
        if self.constrained or self.must_call:  # the grammar decides where such an output can end
            update = {name: value for name, value in update.items() if name == "max_tokens"}
        if "max_tokens" in update:
            update["max_tokens"] = max(min(max(update["max_tokens"], self.min_tokens), remaining_tokens), 1)
        if "min_tokens" in update:
            max_tokens = update.get("max_tokens", self.max_tokens)
            limit = max(remaining_tokens, 0) if max_tokens is None else max_tokens
            update["min_tokens"] = min(update["min_tokens"], limit)
        return self.model_copy(update=update) if update else self

    @field_validator("stop", mode="before")
    @classmethod
    def _wrap_single_stop(cls, stop: Any) -> Any:
        return (stop,) if isinstance(stop, str) else stop

    @field_validator("truncate_prompt_tokens")
    @classmethod
    def _reject_zero(cls, length: int | None) -> int | None:
        if length == 0:
            raise ValueError("it must be positive, or -1")
        return length

    @classmethod
    def from_kwargs(cls, options: Mapping[str, Any], defaults: Mapping[str, Any]) -> Self:
        """None means "not given". An invalid option raises a RequestError that names it."""
        explicit = {k: v for k, v in options.items() if v is not None or k not in cls.model_fields}
        sampling_defaults = {name: value for name, value in defaults.items() if name not in _STOPPING_OPTIONS}
        try:
            return cls(**sampling_defaults | explicit)
        except ValidationError as error:
            first = error.errors()[0]
            name = first["loc"][0]
            if first["type"] == "extra_forbidden":
                raise RequestError(
                    f"There is no option named {name!r}.{suggest_name(str(name), cls.model_fields)}"
                ) from None
            raise RequestError(f"Invalid value for {name}: {first['msg']}.") from None
