"""The generator of the API reference."""
