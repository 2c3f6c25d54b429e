"""An answer's speed, in llama-server's terms."""

from forerun.engine.results import Stats


def timings(stats: Stats, generated: int) -> dict[str, float]:
    computed = stats.prompt_tokens - stats.cached_tokens
    drafts = {"draft_n": stats.drafted, "draft_n_accepted": stats.accepted} if stats.drafted else {}
    return {
        "cache_n": stats.cached_tokens,
        **_phase("prompt", computed, computed, stats.prefill_seconds),
        # The first token comes out of the prompt's pass, so decoding's clock does not cover it.
        **_phase("predicted", generated, generated - 1, stats.decode_seconds),
        **drafts,
    }


def _phase(name: str, count: int, timed: int, seconds: float) -> dict[str, float]:
    rated = timed > 0 and seconds > 0
    return {
        f"{name}_n": count,
        f"{name}_ms": seconds * 1e3,
        f"{name}_per_token_ms": seconds * 1e3 / timed if rated else 0.0,
        f"{name}_per_second": timed / seconds if rated else 0.0,
    }
