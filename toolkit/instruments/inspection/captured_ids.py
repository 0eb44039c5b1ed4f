"""The token ids that a stream's capture holds, for `trace stream`."""

from toolkit.instruments.inspection.capture import read_capture
from toolkit.instruments.inspection.response import build_response
from toolkit.tokens.table import TokenTable


def read_captured_ids(capture: str, table: TokenTable) -> tuple[list[int] | None, list[str]]:
    """Return the ids, if they are complete and the chunks should spell them, and any matched stop string."""
    outputs = build_response(read_capture(capture)).outputs
    if not outputs or not outputs[0].is_plain:  # a parser has removed markup from the chunks
        return None, []
    output = outputs[0]
    stops = [output.stop_string] if output.stop_string else []
    if output.token_ids:
        return output.token_ids, stops
    # llama.cpp merges the tokens of one character into one entry, which has only the last id.
    entry_ids = [
        entry.id
        for entry in output.entries
        if entry.id is not None and 0 <= entry.id < len(table) and table.rows[entry.id] == entry.token_bytes
    ]
    return (entry_ids if entry_ids and len(entry_ids) == len(output.entries) else None), stops
