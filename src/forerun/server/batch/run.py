"""Answers a file of requests through the server's endpoints, and goes on where an earlier run stopped."""

import asyncio
import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Any

from forerun.errors import ForerunError, UnavailableError
from forerun.server.batch.bodies import CHAT, COMPLETIONS, EMBEDDINGS, Defaults, request_of
from forerun.server.batch.requests import InputLine, Key, Requests, open_requests
from forerun.server.batch.results import Results
from forerun.server.endpoint import answer
from forerun.server.errors import ApiError, as_api_error
from forerun.server.host import Host
from forerun.server.routes import BY_PATH


@dataclass
class Tally:
    total: int = 0
    earlier: int = 0  # have records from earlier runs
    ended: int = 0  # in this run
    failed: int = 0  # of both
    first_failure: str | None = None  # in this run
    put_off: int = 0  # met a passing fault, and have no record
    first_put_off: str | None = None

    @property
    def left(self) -> int:
        return self.total - self.earlier - self.ended


class Batch:
    """Checks the two files against each other when it is made, before a model is loaded or a byte changed."""

    def __init__(self, requests: Requests, results: Results, retry_failed: bool) -> None:
        self._requests, self._results = requests, results
        self._done: set[Key] = set()
        self.tally = Tally()
        records = results.read()
        for entry in requests:
            self.tally.total += 1
            record = records.get(entry.key)
            if record and record.digest == entry.digest and not (record.failed and retry_failed):
                del records[entry.key]
                self._done.add(entry.key)
                self.tally.failed += record.failed
            elif record and not record.failed:
                raise self._mismatch(f"line {entry.line} of {requests.name} has changed")
        if not self.tally.total:
            raise ForerunError(f"{requests.name} holds no requests; give a JSON object on each line")
        for key, record in records.items():
            if not record.failed:
                which = f"the id {key:.80}" if isinstance(key, str) else f"request number {key + 1}"
                raise self._mismatch(f"{requests.name} has lost {which}")
        self.tally.earlier = len(self._done)
        results.resume(without=records)  # failures to try again, or whose lines have been mended

    async def run(self, host: Host, defaults: Defaults, parallel: int, report: Callable[[], None]) -> None:
        waiting = (entry for entry in self._requests if entry.key not in self._done)

        async def work() -> None:
            for entry in waiting:
                try:
                    outcome = await _outcome(host, entry, defaults)
                except UnavailableError as error:
                    self.tally.put_off += 1
                    place = f"line {entry.line} of {self._requests.name}"
                    self.tally.first_put_off = self.tally.first_put_off or f"{place}: {error}"
                    continue
                self._results.append(entry, outcome)
                self.tally.ended += 1
                if outcome["error"]:
                    self.tally.failed += 1
                    self.tally.first_failure = self.tally.first_failure or outcome["error"]["message"]
                report()
                await asyncio.sleep(0)  # a run of bad lines never waits, and would hold up results

        workers = [asyncio.create_task(work()) for _ in range(parallel)]
        try:
            await asyncio.gather(*workers)
        finally:
            for worker in workers:
                worker.cancel()
            await asyncio.gather(*workers, return_exceptions=True)
            waiting.close()
        self._requests.check_unchanged()

    def _mismatch(self, cause: str) -> ForerunError:
        return ForerunError(
            f"{cause} since its result was written to {self._results.name}; "
            "restore it, or name another file for the results"
        )


@contextmanager
def open_batch(source: str, target: str, settings: str, retry_failed: bool) -> Iterator[Batch]:
    """`settings` stands for all else that shapes a result. One file never mixes two."""
    if target == "-":
        raise ForerunError("the results need a file, so that a run can resume; name one")
    with open_requests(source) as requests:
        if os.path.exists(target) and requests.is_file(target):
            raise ForerunError(f"{target} is the file of requests; name another for the results")
        with closing(Results(target, settings)) as results:
            yield Batch(requests, results, retry_failed)


async def _outcome(host: Host, entry: InputLine, defaults: Defaults) -> dict[str, Any]:
    """The record's fields that OpenAI's format has, and the answer's text. A passing fault has none."""
    name, path = f"batch_req_{entry.digest}_{entry.index}", CHAT
    try:
        if isinstance(entry.request, ApiError):
            raise entry.request
        path, body = request_of(entry.request, defaults)
        reply = await answer(host, BY_PATH[path], body)
    except ForerunError as error:
        if host.failure:  # no fault of this request, so it gets no record and the next run takes it
            raise ForerunError(f"{error}; the same command goes on from here") from error
        fault: ApiError = as_api_error(error)
        if fault.status == 503:
            raise UnavailableError(fault.message) from error
        response = {"status_code": fault.status, "request_id": name, "body": BY_PATH[path].errors(fault)}
        cause = {
            "code": fault.code or ("server_error" if fault.status >= 500 else "invalid_request"),
            "message": f"line {entry.line}: {fault.message}",
        }
        return {"id": name, "response": response, "error": cause}
    response = {"status_code": 200, "request_id": name, "body": reply}
    text = {} if path == EMBEDDINGS else {"text": _text(path, reply)}
    return {"id": name, **text, "response": response, "error": None}


def _text(path: str, reply: Any) -> Any:
    if path in (CHAT, COMPLETIONS):
        first = reply["choices"][0]
        return (first["message"]["content"] or "") if path == CHAT else first["text"]
    messages = [item for item in reply.get("output", [reply]) if item["type"] == "message"]
    return "".join(part.get("text", "") for message in messages for part in message["content"])
