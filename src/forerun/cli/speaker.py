"""Prints an answer as it comes, and its statistics after it."""

from collections import Counter
from collections.abc import Generator
from contextlib import closing
from dataclasses import asdict, dataclass

from forerun.cli.terminal import note, note_painted, note_part, write, write_json, write_painted
from forerun.engine import Engine
from forerun.engine.results import Output, Piece

_COLOUR_OF = {
    "lookup": "green",
    "suffix": "green",
    "recycle": "yellow",
    "model": "cyan",
    "self": "blue",
    "window": "blue",
}


@dataclass(frozen=True)
class Speaker:
    engine: Engine
    as_json: bool
    color: bool

    def speak(self, pieces: Generator[Piece, None, None], said: list[Piece], *, reasoning: bool) -> Output:
        """`said` gathers the pieces, and keeps them through a Ctrl-C.

        With `reasoning`, that is no part of the text, and goes to standard error.
        """
        thinking, last = False, "\n"
        with closing(pieces):
            try:
                for piece in pieces:
                    said.append(piece)
                    if self.as_json:
                        continue
                    if reasoning and piece.reasoning:
                        thinking = True
                        note_part(piece.reasoning)
                    if piece.text:
                        if thinking:
                            thinking = False
                            note_part("\n\n")
                        last = piece.text
                        self._show(piece)
            finally:
                if thinking:
                    note_part("\n")
                if not last.endswith("\n"):
                    write("\n")
        assert piece.output is not None
        if self.as_json:
            write_json(asdict(piece.output))
        if self.color:
            _legend(piece.output)
        note(self._statistics(piece.output))
        return piece.output

    def filled_context(self, output: Output) -> bool:
        total = output.stats.prompt_tokens + len(output.token_ids)
        return output.finish_reason == "length" and total >= self.engine.context

    def _show(self, piece: Piece) -> None:
        if self.color:
            write_painted(piece.text, _colour(piece.guessed_by[-1]))
        else:
            write(piece.text)

    def _statistics(self, output: Output) -> str:
        stats, count = output.stats, len(output.token_ids)
        prompt = f"prompt: {_tokens(stats.prompt_tokens)}"
        if stats.cached_tokens:
            prompt += f" ({stats.cached_tokens} cached)"
        if stats.prefill_seconds:
            prompt += f", {(stats.prompt_tokens - stats.cached_tokens) / stats.prefill_seconds:.1f} tokens/s"
        answer = f"answer: {_tokens(count)}"
        if count > 1 and stats.decode_seconds:
            answer += f", {(count - 1) / stats.decode_seconds:.1f} tokens/s"
        if output.finish_reason == "length":
            answer += ", cut at " + ("the context's end" if self.filled_context(output) else "--max-tokens")
        parts = [prompt, answer]
        if self.engine.status().drafting and stats.steps > 1:
            share = f" ({stats.accepted / stats.drafted:.0%})" if stats.drafted else ""
            a_step = (count - 1) / (stats.steps - 1)  # the first token and step are the prompt's
            parts += [
                f"drafted {stats.drafted}, accepted {stats.accepted}{share}, {a_step:.2f} tokens a step",
                f"draft {stats.draft_seconds:.2f} s, target {stats.target_seconds:.2f} s",
            ]
        if stats.attention_hit_rates:
            from forerun.measure.report import hit_rates  # which imports the benchmarks' settings

            parts.append(f"attention hits: {hit_rates(stats.attention_hit_rates)}")
        elif self.engine.options.attention_speculation is not None:
            window = self.engine.options.attention_window
            parts.append(f"attention: no guesses (they begin past the prompt and {2 * window} tokens)")
        return " | ".join([*parts, f"seed: {output.seed}"])


def _colour(drafter: str | None) -> str | None:
    return None if drafter is None else _COLOUR_OF.get(drafter, "magenta")


def _legend(output: Output) -> None:
    counts = Counter(output.guessed_by)
    parts: list[tuple[str, str | None]] = [(f"not guessed (plain): {counts.pop(None, 0)}", None)]
    for drafter, count in counts.most_common():
        parts += [(" | ", None), (f"{drafter} ({_colour(drafter)}): {count}", _colour(drafter))]
    note_painted(parts)


def _tokens(count: int) -> str:
    return "1 token" if count == 1 else f"{count} tokens"
