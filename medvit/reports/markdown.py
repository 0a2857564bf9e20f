"""Users' text in a Markdown file."""

import re


def escape(text: object) -> str:
    """On one line, and with nothing left that Markdown or HTML would act on inside a line."""
    return re.sub(r"([\\`*_\[\]<>|$&~])", r"\\\1", " ".join(str(text).split()))
