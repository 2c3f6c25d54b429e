"""llama-server's /infill, which llama.vim and llama.vscode call."""

from dataclasses import replace

from pydantic import Field

from forerun.chat.infill import Infill, SourceFile
from forerun.sampling.order import split_names
from forerun.server.endpoint import PendingReply
from forerun.server.job import Job
from forerun.server.parsing import Body, Json, ListOf
from forerun.server.protocols.llamacpp.completion import CompletionBody
from forerun.server.protocols.llamacpp.writer import LlamaServerWriter
from forerun.server.protocols.samplers import llama_order
from forerun.server.request import Answer
from forerun.server.service import Service


class ExtraChunk(Body):
    filename: str = "tmp"
    text: str


class InfillBody(CompletionBody):
    input_prefix: str
    input_suffix: str
    input_extra: ListOf[ExtraChunk] = Field(
        default_factory=list, description="Other files, the oldest first."
    )
    prompt: str = Field("", description="The end of the prefix: the cursor's line, up to the cursor.")


class InfillWriter(LlamaServerWriter):
    def __init__(self, service: Service, job: Job, body: CompletionBody, cut: bool) -> None:
        super().__init__(service, job, body)
        self._cut = cut

    def _summary(self, answer: Answer) -> Json:
        return super()._summary(answer) | ({"truncated": True} if self._cut else {})


def infill(service: Service, body: InfillBody) -> PendingReply:
    form = Infill(service.engine.tokenizer, service.name)
    files = [SourceFile(chunk.filename, chunk.text) for chunk in body.input_extra]
    answer = max(body.n_predict, 1) if body.n_predict >= 0 else None
    tokens, cut = form.fitted(
        body.input_prefix + body.prompt, body.input_suffix, files, service.context, answer
    )
    request = body.model_copy(update={"prompt": tokens} | _as_greedy(body.samplers)).request(service)
    job = service.prepare(replace(request, params=form.ending(request.params)))
    return PendingReply(job, InfillWriter(service, job, body, cut), body.stream)


def _as_greedy(samplers: str | list[str] | None) -> Json:
    """We lack the infill sampler. It drops text of under 20% probability, so greedy comes near it."""
    names = split_names([samplers] if isinstance(samplers, str) else samplers or ())
    if "infill" not in names:
        return {}
    return {
        "temperature": 0.0,
        "samplers": [*(x for x in llama_order(names) if x != "temperature"), "temperature"],
    }
