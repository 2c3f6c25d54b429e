"""What /metrics reports. No label holds a user's text, so the set of series stays small."""

from collections.abc import Callable, Sequence
from functools import partial

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector, generate_latest

from forerun.engine.results import Stats, Status
from forerun.plan.shapes import PAGE

_FIRST = (0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300, 600)
_BETWEEN = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.075, 0.1, 0.15, 0.25, 0.5, 1, 2.5, 5)
# Each is summed over the loaded models.
_LEVELS: dict[str, tuple[str, Callable[[Status], float]]] = {
    "sequences_running": ("Sequences in the batch.", lambda x: x.running),
    "sequences_waiting": ("Sequences that wait for a place in the batch.", lambda x: x.waiting),
    "cache_pages_used": (f"Pages of {PAGE} tokens that sequences hold.", lambda x: x.pages_used),
    "cache_pages_idle": ("Pages that keep a prefix for later.", lambda x: x.pages_idle),
    "cache_pages_limit": ("Pages that the memory budget allows.", lambda x: x.pages_limit),
    "models_loaded": ("Models in memory.", lambda x: 1),
}


class Metrics:
    def __init__(self, statuses: Callable[[], Sequence[Status]], load: Callable[[], int]) -> None:
        self._statuses = statuses
        registry = self._registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        counter = partial(Counter, namespace="forerun", registry=registry)
        gauge = partial(Gauge, namespace="forerun", registry=registry)
        histogram = partial(Histogram, namespace="forerun", unit="seconds", registry=registry)
        self._first = histogram(
            "time_to_first_token", "From the start of an answer to its first token.", buckets=_FIRST
        )
        self._between = histogram("time_between_tokens", "From one token to the next.", buckets=_BETWEEN)
        self._responses = counter("responses", "HTTP responses.", ["path", "status"])
        self._answers = counter("answers", "Answers, by how they ended.", ["reason"])
        self._prompt = counter("prompt_tokens", "Tokens of prompts, cached or not.")
        self._cached = counter("cached_prompt_tokens", "Tokens of prompts that came from the cache.")
        self._generated = counter("generated_tokens", "Tokens of answers.")
        self._drafted = counter("drafted_tokens", "Guesses made for finished answers.", ["drafter"])
        self._accepted = counter("accepted_tokens", "Guesses that proved right.", ["drafter"])
        self._rows = counter("attention_rows", "Tokens of finished answers that attention guessed for.")
        self._hits = counter("attention_hits", "Those of them that took the guess.", ["layer"])
        gauge("queue_length", "Places taken in the queue, by waiting and running answers.").set_function(load)
        self._levels = [(gauge(name, help), read) for name, (help, read) in _LEVELS.items()]
        self._usage = gauge(
            "cache_usage_ratio", "The share of pages that sequences hold, in the fullest model."
        )

    def response(self, path: str, status: int) -> None:
        self._responses.labels(path, status).inc()

    def prompt(self, stats: Stats) -> None:
        self._prompt.inc(stats.prompt_tokens)
        self._cached.inc(stats.cached_tokens)

    def encoded(self, tokens: int) -> None:
        self._prompt.inc(tokens)

    def token(self, seconds: float, first: bool) -> None:
        (self._first if first else self._between).observe(seconds)
        self._generated.inc()

    def finished(self, reason: str, stats: Stats) -> None:
        self._answers.labels(reason).inc()
        for drafter, count in stats.drafted_by.items():
            self._drafted.labels(drafter).inc(count)
            self._accepted.labels(drafter).inc(stats.accepted_by.get(drafter, 0))
        self._rows.inc(stats.attention_rows)
        for layer, rate in enumerate(stats.attention_hit_rates):
            self._hits.labels(layer).inc(round(rate * stats.attention_rows))

    def unfinished(self, count: int, reason: str) -> None:
        self._answers.labels(reason).inc(count)

    def exposition(self) -> bytes:
        statuses = self._statuses()
        for gauge, read in self._levels:
            gauge.set(sum(map(read, statuses)))
        self._usage.set(max((x.pages_used / x.pages_limit for x in statuses if x.pages_limit), default=0))
        return generate_latest(self._registry)
