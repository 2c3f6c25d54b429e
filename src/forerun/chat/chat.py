"""The chat layer of one engine."""

from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from forerun.chat.format import ChatFormat, Turn
from forerun.chat.keywords import checked, conversation_of
from forerun.chat.question import PlainQuestion, Question
from forerun.chat.template import ChatTemplate, Messages
from forerun.chat.trim import trimmed
from forerun.errors import ForerunError
from forerun.sampling.params import SamplingParams, complete

if TYPE_CHECKING:
    from forerun.engine import Engine

_Variables = Mapping[str, Any] | None


class Chat:
    """Renders conversations for an engine's model. Its `format` is None if that has no chat template.

    `variables` are the template's, and `keywords` those of `ChatKeywords`.
    """

    def __init__(self, engine: "Engine") -> None:
        self._engine = engine
        self.format: ChatFormat | None = None
        if engine.chat_template is not None:
            template = ChatTemplate(engine.chat_template, engine.tokenizer)
            variables = engine.options.chat_template_kwargs
            self.format = ChatFormat(template, variables, engine.response_template, engine)

    def encode(self, messages: Messages, variables: _Variables = None) -> list[int]:
        """The prompt for the assistant's next turn, as ids that the context holds."""
        asked = conversation_of(messages, variables, {})
        return self._engine.encode_with(partial(self._format.encode, asked))

    def tokenize(self, messages: Messages, variables: _Variables, keywords: Mapping[str, Any]) -> list[int]:
        """The prompt, whether or not the context holds it."""
        return self._format.encode(conversation_of(messages, variables, checked(keywords)))

    def ask(
        self,
        messages: Messages,
        params: SamplingParams | None,
        variables: _Variables,
        keywords: Mapping[str, Any],
    ) -> Question:
        """With any keyword the turn runs as the server runs it, and with none as its prompt's ids would."""
        engine, given = self._engine, checked(keywords)
        conversation = conversation_of(messages, variables, given)
        # Completed here, since a call's id follows from the seed.
        params = complete(
            SamplingParams() if params is None else params, engine.sampling_defaults, engine.vocabulary
        )
        turns: list[Turn] = []

        def tokens(limit: int) -> list[int]:
            turns.append(self._format.prepare(conversation, params if given else SamplingParams(), limit))
            return turns[0].tokens

        engine.encode_with(tokens)
        if given:
            return Question(turns[0], given.get("thinking_budget"))
        return PlainQuestion(turns[0], params, engine.tokenizer)

    def check_sight(self) -> None:
        """Raises with the reason if the model reads no pictures."""
        self._format.check_sight()

    def trimmed(self, messages: Messages, keywords: Mapping[str, Any], limit: int) -> Messages:
        """Without the oldest turns, as far as the prompt would pass `limit` tokens."""
        return trimmed(self._format, conversation_of(messages, None, checked(keywords)), limit).messages

    @property
    def _format(self) -> ChatFormat:
        if self.format is None:
            raise ForerunError(f"{self._engine.name} has no chat template; give one, or send plain text")
        return self.format
