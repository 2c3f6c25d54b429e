"""The end of a prompt: the start of the answer, where a client has written one or ruled reasoning out."""

from collections.abc import Callable

from forerun.chat.dialects.dialect import Dialect
from forerun.sampling.thinking import Thinking

_NEAR = 64  # characters from the prompt's end, within which an opening tag belongs to an empty block


def prefilled(
    prompt: str, dialect: Dialect, content: str, reasoning: str, silence: bool, quote: Callable[[str], str]
) -> tuple[str, Thinking | None]:
    """The prompt, and where the answer stands in its reasoning: None if that is over.

    With `silence`, an empty block keeps the model from reasoning.
    """

    def answer() -> str:
        return dialect.text_open.usual + quote(content) if content else ""

    if (tags := dialect.reasoning) is None:
        return prompt + answer(), None
    opener, closer = tags.open.strip(), tags.close.strip()
    if content.lstrip().startswith(opener):
        reasoning, closed, content = content.lstrip().removeprefix(opener).partition(closer)
        reasoning, content = reasoning.lstrip("\n"), content.lstrip("\n")
        wanted, answering = True, bool(closed)
    else:
        wanted, answering = bool(reasoning), bool(content) or silence
    if prompt.rstrip().endswith(closer) and not tags.ends_prompts:  # the template has ruled reasoning out
        if not wanted:
            return prompt + answer(), None
        prompt = prompt[: prompt.rfind(opener if opener in prompt[-_NEAR:] else closer)]
    inside = prompt.rstrip().endswith(opener)
    if not inside and not wanted and (content or not answering):
        return prompt + answer(), None if content else Thinking(opener, closer)
    prompt += "" if inside else tags.open
    if answering:
        return f"{prompt}{quote(reasoning.rstrip())}{tags.close}{answer()}", None
    return prompt + quote(reasoning), Thinking(opener, closer, inside=True)
