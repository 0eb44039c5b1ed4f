"""However an output is cut into chunks, its blocks are the same."""

from hypothesis import given, settings
from hypothesis import strategies as st

from toolkit.output.records import Chunk, ToolCall, join_chunks
from toolkit.protocol.blocks import BlockSplitter

DELTAS = st.lists(st.text("ab", min_size=1, max_size=2), max_size=3)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(DELTAS, DELTAS, st.lists(DELTAS, max_size=3), st.integers(1, 5))
def test_blocks_do_not_depend_on_chunk_boundaries(reasoning, text, calls, chunk_size):
    deltas = [*(Chunk(reasoning=delta) for delta in reasoning), *map(Chunk, text)]
    for index, arguments in enumerate(calls):
        deltas.append(Chunk(tool_calls=[ToolCall(index, f"id{index}", "f")]))
        deltas += [Chunk(tool_calls=[ToolCall(index, arguments=delta)]) for delta in arguments]
    splitter, events = BlockSplitter(), []
    for start in range(0, len(deltas), chunk_size):
        events += splitter.push_chunk(join_chunks(deltas[start : start + chunk_size]))
    events += splitter.finish()

    expected = [
        (kind, "", "".join(parts)) for kind, parts in (("reasoning", reasoning), ("text", text)) if parts
    ]
    expected += [("call", f"id{index}", "".join(arguments)) for index, arguments in enumerate(calls)]
    assert [(block.kind, block.call.id, block.text) for block in splitter.blocks] == (
        expected or [("text", "", "")]
    )
    assert [(event, block.index) for event, block in events if event != "delta"] == [
        (event, index) for index in range(len(splitter.blocks)) for event in ("start", "stop")
    ]
