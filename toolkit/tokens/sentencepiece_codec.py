"""SentencePiece model files."""

from collections.abc import Sequence
from pathlib import Path

from sentencepiece import SentencePieceProcessor, sentencepiece_model_pb2

from toolkit.errors import LoadError
from toolkit.tokens.codec import Codec, Segment, build_table, decode_piece

# A model that round-trips this text has byte fallback, and neither folds characters nor trims spaces.
_ROUND_TRIP_PROBE = " A  ﬁ\n\U00010348 "


class SentencePieceCodec(Codec):
    uses_space_mark = True

    def __init__(self, path: Path) -> None:
        try:
            self._prompt_encoder = model = SentencePieceProcessor(model_file=str(path))
        except (RuntimeError, OSError, ValueError):
            raise LoadError(
                f"{path} is not a tokenizer.json, a tekken.json, a SentencePiece model or a tiktoken file."
            ) from None
        spec = sentencepiece_model_pb2.ModelProto()  # type: ignore[attr-defined]  # generated at import
        spec.ParseFromString(model.serialized_model_proto())
        spec.normalizer_spec.add_dummy_prefix = False
        self._continuation_encoder = SentencePieceProcessor(model_proto=spec.SerializeToString())

        texts, controls = {}, {}
        for token_id in range(model.vocab_size()):
            if model.is_control(token_id) or model.is_unknown(token_id):
                controls[token_id] = model.id_to_piece(token_id)
            else:
                texts[token_id] = decode_piece(model.id_to_piece(token_id), model.is_byte(token_id))
        self.table = build_table(texts, controls, {})
        self.auto_bos_id = model.bos_id() if model.bos_id() >= 0 else None
        decoded = b"".join(
            self.table.rows[token_id] for token_id in self.encode_continuation(_ROUND_TRIP_PROBE)
        )
        self.lossy = decoded != _ROUND_TRIP_PROBE.encode()

    def encode(self, text: str) -> list[int]:
        return self._prompt_encoder.encode(text)

    def encode_continuation(self, text: str) -> list[int]:
        return self._continuation_encoder.encode(text)

    def encode_segments(self, segments: Sequence[Segment]) -> list[int]:
        """Only the text at the start of the sequence gets the dummy prefix."""
        ids: list[int] = []
        for segment in segments:
            encode = self.encode if ids in ([], [self.auto_bos_id]) else self.encode_continuation
            ids += [segment] if isinstance(segment, int) else encode(segment)
        return ids
