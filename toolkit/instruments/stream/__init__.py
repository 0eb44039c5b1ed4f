"""The stream trace: how a stream's chunks align with its tokens and their bytes."""
