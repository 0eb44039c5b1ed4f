"""The families of output formats: each one's reasoning markup, tool-call variants and EOS tokens."""

from collections.abc import Callable, Container
from dataclasses import dataclass

from toolkit.errors import RequestError
from toolkit.tokens.formats import catalog
from toolkit.tokens.formats.markup import Choice, Ignored, Lenient, Markup, make_optional
from toolkit.tokens.layout import AnswerFormat, Marker, ReasoningFormat, ToolCallFormat, bind_marker
from toolkit.tokens.reasoning import MISTRAL_THINK_TAGS, THINK_TAGS, ReasoningTags

GetMarkerId = Callable[[str], int | None]


@dataclass(frozen=True)
class MessageFormat:
    """The markup of reasoning, and any around the answer. `markers` are the special tokens in that text."""

    tags: ReasoningTags
    markers: tuple[str, ...]
    answer_open: str = ""
    answer_close: str = ""
    delimiters: Markup = ()

    def bind_reasoning(self, get_marker_id: GetMarkerId, opened: bool = False) -> ReasoningFormat:
        markers = self._bind_markers(get_marker_id)
        return ReasoningFormat(
            bind_marker(self.tags.open, markers), bind_marker(self.tags.close, markers), opened
        )

    def bind_answer(self, get_marker_id: GetMarkerId, opened: bool = False) -> AnswerFormat | None:
        if not self.answer_open:
            return None
        markers = self._bind_markers(get_marker_id)
        close = bind_marker(self.answer_close, markers) if self.answer_close else None
        return AnswerFormat(bind_marker(self.answer_open, markers), close, self.delimiters, markers, opened)

    def _bind_markers(self, get_marker_id: GetMarkerId) -> tuple[Marker, ...]:
        return tuple(Marker(text, get_marker_id(text)) for text in self.markers)


THINK = MessageFormat(THINK_TAGS, THINK_TAGS)
MISTRAL_THINK = MessageFormat(MISTRAL_THINK_TAGS, MISTRAL_THINK_TAGS)
GEMMA_CHANNEL = MessageFormat(
    ReasoningTags("<|channel>thought\n", "<channel|>"), ("<|channel>", "<channel|>")
)
HARMONY_CHANNELS = MessageFormat(
    ReasoningTags("<|channel|>analysis<|message|>", "<|end|><|start|>assistant"),
    tuple(marker.text for marker in catalog.HARMONY_MARKERS),
    answer_open="<|channel|>final<|message|>",
    delimiters=Choice(
        (
            "<|channel|>",
            Ignored("[a-z]{1,32}"),
            make_optional(" <|constrain|>", Ignored("[a-z]{1,32}")),
            "<|message|>",
        ),
        "<|start|>assistant",
        "<|end|>",
        Lenient("<|call|>"),
    ),
)
KIMI_K3_SECTIONS = MessageFormat(
    ReasoningTags("<|open|>think<|sep|>", "<|close|>think<|sep|>"),
    tuple(marker.text for marker in catalog.KIMI_K3_MARKERS),
    answer_open="<|open|>response<|sep|>",
    answer_close="<|close|>response<|sep|><|close|>message<|sep|>",
    delimiters=Choice("<|open|>response<|sep|>", "<|close|>response<|sep|>", "<|close|>message<|sep|>"),
)
# The formats whose reasoning tags are not single markers. `Tokenizer.reasoning_tags` has only the others.
CHANNEL_FORMATS = (GEMMA_CHANNEL, HARMONY_CHANNELS, KIMI_K3_SECTIONS)


def find_channel_format(source: Container[str]) -> MessageFormat | None:
    """The one of CHANNEL_FORMATS whose tags have all their markers in a template, or in a vocabulary."""
    for candidate in CHANNEL_FORMATS:
        if all(marker in source for marker in candidate.markers if marker in "".join(candidate.tags)):
            return candidate
    return None


@dataclass(frozen=True)
class OutputFormat:
    """A family of formats. A model uses one of `message_formats` and one of `call_formats`."""

    name: str
    message_formats: tuple[MessageFormat, ...]
    eos_texts: tuple[str, ...]

    @property
    def call_formats(self) -> tuple[ToolCallFormat, ...]:
        return tuple(variant for variant in catalog.TOOL_CALL_FORMATS if variant.name == self.name)

    @property
    def markers(self) -> tuple[str, ...]:
        """The text of each special token in the family's markup, without its EOS tokens.

        >>> get_output_format("qwen3-hermes").markers
        ('<think>', '</think>', '<tool_call>', '</tool_call>')
        """
        texts = [text for message_format in self.message_formats for text in message_format.markers]
        texts += [marker.text for variant in self.call_formats for marker in variant.markers]
        return tuple(dict.fromkeys(texts))


_CHATML_EOS = ("<|im_end|>", "<|endoftext|>")
OUTPUT_FORMATS = {
    output_format.name: output_format
    for output_format in (
        OutputFormat("qwen3-hermes", (THINK,), _CHATML_EOS),
        OutputFormat("qwen3-xml", (THINK,), _CHATML_EOS),
        OutputFormat(
            "llama",
            (THINK,),
            ("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|eot|>", "<|eom|>", "<|im_end|>"),
        ),
        OutputFormat("mistral", (MISTRAL_THINK, THINK), ("</s>",)),
        OutputFormat("gemma4", (GEMMA_CHANNEL,), ("<turn|>", "<|tool_response>", "<eos>")),
        OutputFormat("gpt-oss", (HARMONY_CHANNELS,), ("<|return|>", "<|call|>")),
        OutputFormat("glm", (THINK,), ("<|user|>", "<|observation|>", "<|endoftext|>")),
        OutputFormat("deepseek", (THINK,), ("<｜end▁of▁sentence｜>",)),
        OutputFormat("kimi", (THINK, KIMI_K3_SECTIONS), ("<|im_end|>", "<|end_of_msg|>")),
    )
}


def get_output_format(name: str) -> OutputFormat:
    if not isinstance(name, str) or name not in OUTPUT_FORMATS:
        raise RequestError(f"output_format must be one of {', '.join(OUTPUT_FORMATS)}, not {name!r}.")
    return OUTPUT_FORMATS[name]
