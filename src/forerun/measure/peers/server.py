"""A server on this machine that speaks llama-server's /completion."""

import ipaddress
import json
from collections.abc import Generator, Sequence
from contextlib import closing
from http.client import HTTPConnection, HTTPException
from time import perf_counter
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from forerun.errors import ForerunError
from forerun.load.text import one_line, parse_json
from forerun.measure.arm import Trial, TrialAnswer, TrialRequest
from forerun.measure.peers.package import PeerSetup

_TIMEOUT_SECONDS = 600  # of silence, and one more for each token of the prompt: a long prefill takes minutes


class Address(NamedTuple):
    url: str
    host: str  # a numeric address, so that no resolver has a say
    port: int
    path: str


def loopback_address(url: str) -> Address:
    try:
        parts = urlsplit(url)
        host = ipaddress.ip_address("127.0.0.1" if parts.hostname == "localhost" else parts.hostname or "")
        if parts.scheme == "http" and host.is_loopback and parts.username is None:
            return Address(url, str(host), parts.port or 80, parts.path.rstrip("/").removesuffix("/v1"))
    except ValueError:
        pass
    raise ForerunError(
        f"a peer's URL must be plain http on this machine, such as http://127.0.0.1:8080, not {url!r}"
    )


class ServerPeer:
    """Tokens are timed as they arrive."""

    def __init__(self, address: Address, setup: PeerSetup) -> None:
        self._address = address
        self._setup = setup
        self._name = f"the server at {address.url}"
        self._complete([0], 1, 1)  # a server that is not there is found before any round is spent

    def decode(self, prompt: list[int], steps: int, kept: int = 0) -> float:
        arrivals = self._complete(prompt, steps + 1, None if kept else len(prompt))
        if len(arrivals) < 2:
            raise ForerunError(f"{self._name} sent its answer in one piece, so decode cannot be timed")
        return arrivals[-1] - arrivals[0]

    def prefill(self, prompt: list[int], kept: int = 0) -> float:
        if kept:  # a server drops what its cache holds past the end of a prompt
            self._complete(prompt[:kept], 1, None)
        return self._complete(prompt, 1, len(prompt) - kept)[0]

    def settle(self, prompt: list[int]) -> None:
        pass

    def rows(self, tokens: list[int], depth: int, counts: Sequence[int]) -> None:
        return None

    def answer(self, request: TrialRequest, lookup: int) -> Trial:
        """By the server's own clock, which starts at the first token."""
        sampling = {"top_k": 0 if request.temperature else 1, "top_p": 1, "min_p": 0, "repeat_penalty": 1}
        body = {
            "prompt": request.tokens,
            "n_predict": request.max_tokens,
            "temperature": request.temperature,
            "seed": request.seed,
            "logit_bias": [],  # or ik_llama.cpp keeps an earlier request's ignore_eos
            "cache_prompt": True,
            "stream": True,
        }
        events = list(stream_events(self._address, "/completion", body | sampling))
        try:
            timings = events[-1]["timings"]
            tokens, seconds = int(timings["predicted_n"]), float(timings["predicted_ms"]) / 1e3
            drafted, accepted = (int(timings.get(key, 0)) for key in ("draft_n", "draft_n_accepted"))
        except (LookupError, TypeError, ValueError) as error:
            raise ForerunError(f"{self._name} gave no timings; is it a llama-server?") from error
        if events[-1].get("truncated"):
            raise ForerunError(f"{self._name} cut the text short; give it a context of {self._setup.context}")
        text = "".join(str(event.get("content", "")) for event in events)
        steps = max(tokens - 1 - accepted, min(tokens - 1, 1), 0)
        answer = TrialAnswer(tokens=tokens, steps=steps, drafted=drafted, accepted=accepted, text=text)
        return Trial(answers=[answer], decode_seconds=seconds, passes=steps)

    def describe(self) -> dict[str, str]:
        setup = self._setup
        wanted = f"{setup.file}, {setup.threads} threads and a cache in {setup.kv}"
        return {"name": self._name, "settings": f"its own, which compare fairly only with {wanted}"}

    def close(self) -> None:
        pass

    def _complete(self, prompt: list[int], count: int, fresh: int | None) -> list[float]:
        """When each event came, from the request. `fresh` tokens must be computed; None is any number."""
        request = {
            "prompt": prompt,
            "n_predict": count,
            "temperature": 0,
            "top_k": 1,
            "repeat_penalty": 1,
            "ignore_eos": True,
            "cache_prompt": fresh != len(prompt),
            "stream": True,
        }
        started = perf_counter()
        arrivals = []
        for event in stream_events(self._address, "/completion", request):
            arrivals.append(perf_counter() - started)
            if event.get("stop"):
                self._check_counts(event, fresh, count)
                return arrivals
        raise ForerunError(f"{self._name} did not finish its answer; is it a llama-server?")

    def _check_counts(self, last: dict[str, Any], prompt: int | None, count: int) -> None:
        timings = last.get("timings")
        done = (timings.get("prompt_n"), timings.get("predicted_n")) if isinstance(timings, dict) else None
        if done and prompt is None:
            prompt = done[0]
        if done not in (None, (prompt, count)):
            raise ForerunError(
                f"{self._name} reports {done} prompt and new tokens, not {(prompt, count)}, so the times do "
                "not compare; give it a larger context, one slot, and no prompt cache beside that slot's"
            )


def stream_events(
    address: Address, route: str, request: dict[str, Any]
) -> Generator[dict[str, Any], None, None]:
    """Closing the iterator hangs up. http.client uses no proxy and follows no redirect."""
    name = f"the server at {address.url}"
    timeout = _TIMEOUT_SECONDS + len(request.get("prompt", ()))
    try:
        with closing(HTTPConnection(address.host, address.port, timeout=timeout)) as connection:
            headers = {"Content-Type": "application/json"}
            connection.request("POST", address.path + route, json.dumps(request).encode(), headers)
            with connection.getresponse() as response:
                if response.status != 200:
                    cause = " ".join(response.read(300).decode(errors="replace").split())
                    raise ForerunError(f"{name} answered {response.status} {response.reason} {cause}".strip())
                for line in response:
                    if line.startswith(b"data:") and line[5:].strip() != b"[DONE]":
                        event = parse_json(line[5:], f"an event from {name}")
                        if "error" in event:
                            raise ForerunError(f"{name} failed: {event['error']!s:.200}")
                        yield event
    except (OSError, HTTPException, UnicodeError) as error:
        raise ForerunError(f"no answer from {name} ({one_line(error)}); is it running?") from error
