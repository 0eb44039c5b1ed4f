"""Runs request lines on an engine, and builds a result row for each."""

import secrets
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from toolkit.errors import EngineError, RequestError, TokenglassError
from toolkit.output.records import Chunk
from toolkit.protocol.endpoints import parse_request
from toolkit.protocol.errors import ApiError, Json, build_error_body
from toolkit.protocol.limits import MAX_BODY_BYTES
from toolkit.protocol.parsing import RequestModel, parse_json
from toolkit.protocol.serving import ServingRequest, prepare_request

if TYPE_CHECKING:
    from toolkit.engine.engine import Engine

MAX_IN_FLIGHT_BYTES = 64 * 2**20  # of the lines whose requests are in the engine

IndexedRow = tuple[int, Json]  # a line's index in the iterable of lines, and its result row


class Line(NamedTuple):
    number: int  # 1-based; 0 for a dataset row that has no line number
    data: bytes


class BatchRequestInput(RequestModel):
    """One line of OpenAI's batch input format."""

    custom_id: str | int | None = None
    method: Literal["POST", "post"] = "POST"
    body: dict[str, Any]
    url: str


def parse_line(data: bytes, *, allow_duplicate_keys: bool = False) -> Any:
    if len(data) > MAX_BODY_BYTES:
        raise RequestError(f"The request is larger than {MAX_BODY_BYTES // 2**20} MiB.")
    try:
        return parse_json(data, allow_duplicate_keys=allow_duplicate_keys)
    except ApiError as error:  # the parser's line number would contradict the file's
        raise RequestError(str(error).replace(" at line 1 column", " at column")) from None


def is_malformed(data: bytes) -> bool:
    """Whether a line is rejected regardless of the model and its settings."""
    try:
        request_input = BatchRequestInput.from_fields(parse_line(data))
        parse_request(request_input.url, request_input.body)
    except TokenglassError:
        return True
    return False


def count_prompt_tokens(engine: "Engine", data: bytes) -> int | None:
    """A line's `usage.prompt_tokens`, or None if this engine rejects it."""
    try:
        request_input = BatchRequestInput.from_fields(parse_line(data))
        request = parse_request(request_input.url, request_input.body | {"model": None})
        return prepare_request(engine, request).usage.num_prompt_tokens
    except TokenglassError:
        return None


def build_error_row(line: Line, error: Exception) -> Json:
    status, body = build_error_body(error)
    detail = body["error"]
    message = (f"Line {line.number}: " if line.number else "") + detail["message"]
    row_error = {"code": detail["code"] or detail["type"], "message": message}
    return _build_row(line, _find_custom_id(line), status, body, row_error)


def _find_custom_id(line: Line) -> str | int | None:
    """An error row has its line's `custom_id` even if the rest of the line is invalid."""
    with suppress(TokenglassError):
        match parse_line(line.data, allow_duplicate_keys=True):
            case {"custom_id": str() | int() as custom_id}:
                return custom_id
    return None


def _build_row(line: Line, custom_id: str | int | None, status: int, body: Json, error: Json | None) -> Json:
    request_id = secrets.token_hex(12)
    return {
        "id": f"batch_req_{request_id}",
        "custom_id": custom_id,
        "line": line.number or None,
        "response": {"status_code": status, "request_id": f"req_{request_id}", "body": body},
        "error": error,
    }


def process_lines(
    engine: "Engine", lines: Iterable[Line], served_names: Sequence[str] = ()
) -> Iterator[IndexedRow]:
    """Yields a row for each line, in order of completion. Reads lines only as the engine has capacity."""
    window = _RequestWindow(engine, served_names)
    try:
        for index, line in enumerate(lines):
            yield from window.submit_line(index, line)
            while window.is_full or not window.output_queue.empty():
                yield from window.process_next_output()
        while window.in_flight:
            yield from window.process_next_output()
    finally:
        for row in window.in_flight.values():
            row.request.cancel()


@dataclass
class _InFlightRow:
    line: Line
    custom_id: str | int | None
    request: ServingRequest
    chunks: list[Chunk] = field(default_factory=list)


class _RequestWindow:
    """The bounded set of requests that are in the engine, by line index."""

    def __init__(self, engine: "Engine", served_names: Sequence[str]) -> None:
        self.engine, self._served_names = engine, served_names
        self.in_flight: dict[int, _InFlightRow] = {}
        self.output_queue: SimpleQueue[tuple[int, Chunk | Exception]] = SimpleQueue()
        self._choice_count = self._byte_count = 0

    @property
    def is_full(self) -> bool:
        """At twice the sequences of a step, so that a finished sequence is replaced at once."""
        max_num_seqs = self.engine.core.scheduler.limits.max_num_seqs
        return self._choice_count >= 2 * max_num_seqs or self._byte_count >= MAX_IN_FLIGHT_BYTES

    def submit_line(self, index: int, line: Line) -> Iterator[IndexedRow]:
        """Yields an error row if the line is rejected."""
        try:
            fields = parse_line(line.data)
            request_input = BatchRequestInput.from_fields(fields)
            generation_request = parse_request(request_input.url, request_input.body)
            if generation_request.stream:
                raise RequestError("A batch cannot stream; omit stream.")
            request = prepare_request(self.engine, generation_request, served_names=self._served_names)
        except Exception as error:  # no failure of one line ends the job
            yield index, build_error_row(line, error)
            return
        # Not the validated field, which Pydantic may have coerced.
        self.in_flight[index] = _InFlightRow(line, fields.get("custom_id"), request)
        self._choice_count += request.choice_count
        self._byte_count += len(line.data)
        try:
            request.submit(lambda output: self.output_queue.put((index, output)))
        except Exception as error:
            self.output_queue.put((index, error))

    def process_next_output(self) -> Iterator[IndexedRow]:
        """Waits for one engine output, and yields a row if it completes a request."""
        index, output = self.output_queue.get()
        if (row := self.in_flight.get(index)) is None:
            return  # another of its prompts has already failed
        if isinstance(output, Chunk):
            row.chunks.append(output)
            if len(row.chunks) < row.request.choice_count:  # without streaming, a choice is one chunk
                return
        elif self.engine.closed:
            raise EngineError(str(output))  # the line gets no row, so that it runs when the job resumes
        del self.in_flight[index]
        self._choice_count -= row.request.choice_count
        self._byte_count -= len(row.line.data)
        if isinstance(output, Exception):
            row.request.cancel()
            yield index, build_error_row(row.line, output)
            return
        try:
            result = _build_row(row.line, row.custom_id, 200, row.request.build_response(row.chunks), None)
        except Exception as error:
            result = build_error_row(row.line, error)
        yield index, result
