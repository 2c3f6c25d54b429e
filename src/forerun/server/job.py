"""A request that is ready to run: rendered, tokenized, compiled and within the limits."""

import json
from dataclasses import dataclass
from functools import cached_property

from forerun.chat import CallIds, Turn
from forerun.engine.job import EngineJob
from forerun.sampling.params import SamplingParams
from forerun.server.limits import ServerLimits, at_most
from forerun.server.request import Request


@dataclass(frozen=True)
class Job:
    request: Request
    prompts: list[list[int]]
    turns: list[Turn | None]  # for each prompt that was a conversation
    work: list[EngineJob]  # for each prompt

    @property
    def params(self) -> SamplingParams:
        """With the defaults filled in. A seed that was drawn is the first prompt's alone."""
        return self.work[0].params

    @property
    def count(self) -> int:
        return len(self.prompts) * self.request.n

    def call_id(self, answer: int, call: int) -> str:
        return self._call_ids.of(answer, call)

    @cached_property
    def _call_ids(self) -> CallIds:
        return CallIds(self.params.seed, self.prompts)


def check_limits(request: Request, limits: ServerLimits) -> None:
    """All that can be told before any work is spent on the request."""
    params = request.params
    at_most(request.n, limits.n, "n", "n")
    at_most(len(request.prompts) * request.n, limits.answers, "the count of prompts times n", "prompt")
    stops = params.stop or ()
    at_most(len(stops), limits.stops, "the count of stop strings", "stop")
    at_most(max(map(len, stops), default=0), limits.stop_length, "a stop string's length", "stop")
    at_most(params.logprobs or 0, limits.top_logprobs, "the count of top log-probabilities", "logprobs")
    if params.json_schema is not None:
        at_most(
            len(json.dumps(params.json_schema, ensure_ascii=False)), limits.grammar, "the schema's length"
        )
    at_most(len(params.regex or ""), limits.grammar, "the regex's length", "regex")
    at_most(len(params.grammar or ""), limits.grammar, "the grammar's length", "grammar")
    tools = [tool for prompt in request.prompts for tool in getattr(prompt, "tools", ())]
    at_most(len(tools), limits.tools, "the count of tools", "tools")
