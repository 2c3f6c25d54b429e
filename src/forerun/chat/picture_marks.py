"""Takes pictures through a chat template.

While messages are joined and rearranged, a picture is the model's placeholder in their text. That is a
control token, so no quoted text spells it. The template itself is given a list of parts.
"""

from forerun.chat.conversation import Message
from forerun.chat.dialects.samples import ARGUMENTS
from forerun.chat.picture_parts import PARTS
from forerun.chat.probes import USER, Prober, calling, results
from forerun.errors import ForerunError
from forerun.load.picture import Picture


class PictureMarks:
    """One template's way with pictures."""

    def __init__(self, prober: Prober, placeholder: str, model: str) -> None:
        self._placeholder = placeholder

        def written(*messages: Message) -> str | None:
            """For a picture at the start of the last of them. None if that is not shown."""
            shown = [*messages[:-1], messages[-1] | {"content": f"{placeholder}probe_after"}]
            prompt = prober.render_parted(shown, self._as_parts)
            sound = prompt.count(placeholder) == 1 and "probe_after" in prompt and "'type'" not in prompt
            return prompt if sound else None

        if (one := written(USER)) is None:
            raise ForerunError(f"{model} reads no pictures: its chat template does not show them")
        asking = calling(1, ARGUMENTS)
        self._in_results = written(USER, asking, *results(asking)) is not None
        # All that it writes for a picture, such as the tokens around the placeholder, is what a second adds.
        two = prober.render_parted([USER | {"content": f"{placeholder * 2}probe_after"}], self._as_parts)
        start = one.index("probe_after")
        added = two[start : start + len(two) - len(one)]
        self._written = added if added.count(placeholder) == 1 else placeholder

    def marked(self, messages: list[Message]) -> tuple[list[Message], list[Picture]]:
        """Quoted messages with placeholders in their text, and the pictures in that order."""
        result, pictures = [], list[Picture]()
        for message in map(dict, messages):
            if parts := message.pop(PARTS, None):
                pictures += [part for part in parts if isinstance(part, Picture)]
                message["content"] = "".join(x if isinstance(x, str) else self._placeholder for x in parts)
            result.append(message)
        return result, pictures

    def parted(self, message: Message) -> Message:
        """As the template takes it. Many show only text in a tool's result, so there it is written out."""
        if message["role"] == "tool" and not self._in_results:
            return message | {"content": message["content"].replace(self._placeholder, self._written)}
        return self._as_parts(message)

    def _as_parts(self, message: Message) -> Message:
        if self._placeholder not in message["content"]:
            return message
        parts: list[Message] = []
        for text in message["content"].split(self._placeholder):
            parts += [{"type": "text", "text": text}] * bool(text) + [{"type": "image"}]
        return message | {"content": parts[:-1]}
