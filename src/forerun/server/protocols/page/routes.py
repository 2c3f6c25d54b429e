"""The playground's own route."""

from pydantic import Field

from forerun.server.endpoint import Endpoint
from forerun.server.host import Host
from forerun.server.limits import at_most
from forerun.server.parsing import Body, Json
from forerun.server.protocols.openai.shapes import error_body
from forerun.server.protocols.page.markdown import blocks

_LONGEST = 50_000  # characters; the page sends a longer answer in parts


class MarkdownBody(Body):
    text: str = Field(description=f"At most {_LONGEST:,} characters.")


def _markdown(host: Host, body: MarkdownBody) -> Json:
    at_most(len(body.text), _LONGEST, "the text's length", "text")
    return {"blocks": blocks(body.text)}


ENDPOINTS = [
    Endpoint("/playground/markdown", _markdown, error_body, "Parse Markdown for the playground", quiet=True)
]
