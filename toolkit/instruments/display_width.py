"""Text widths in terminal cells. wcwidth is imported on first use, because its tables are slow to load."""


def get_display_width(text: str) -> int:
    """A CJK character or an emoji sequence takes two cells, and a combining mark none."""
    if text.isascii():  # callers have already escaped control characters
        return len(text)
    import wcwidth

    return wcwidth.width(text, control_codes="ignore")


def pad_to_width(text: str, width: int) -> str:
    return text + " " * (width - get_display_width(text))
