"""Answers one prompt without guesses and then with them, and says what guessing gained.

python scripts/demo.py MODEL DRAFT PROMPT
"""

import argparse
import sys

from rich.console import Console

from forerun import LLM, ForerunError, Output, SamplingParams

_PARAMS = SamplingParams(temperature=0, max_tokens=400)
_console = Console(highlight=False, markup=False, emoji=False, soft_wrap=True)


def answer(title: str, model: str, draft: list[str], prompt: str) -> Output:
    """The model is loaded for this answer alone, so no drafter has seen it before."""
    with LLM(model, draft=draft) as llm:
        _console.print(f"\n{title}\n", style="bold")
        for piece in llm.stream([{"role": "user", "content": prompt}], _PARAMS):
            _console.print(piece.text, style="green" if any(piece.guessed_by) else None, end="")
    _console.print()
    assert piece.output is not None
    return piece.output


def summary(plain: Output, drafted: Output) -> str:
    count = len(plain.token_ids) - 1  # the first token comes with the prompt's pass
    if not count:
        return "The answer is a single token, so there was nothing to guess."
    slow, fast = (count / output.stats.decode_seconds for output in (plain, drafted))
    return (
        f"The same text at {fast / slow:.2f}x the speed: {fast:.1f} tokens a second against {slow:.1f}, "
        f"in {drafted.stats.steps} passes of the model against {plain.stats.steps}."
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("model", "draft", "prompt"):
        parser.add_argument(name)
    given = parser.parse_args()
    _console.print(f"{given.model} answers twice: {given.prompt}")
    plain = answer("One token at a time:", given.model, ["off"], given.prompt)
    # The draft is named because `auto` would not wait for its first download.
    drafted = answer("With guesses, shown in green:", given.model, ["auto", given.draft], given.prompt)
    if drafted.token_ids != plain.token_ids:
        sys.exit("The two answers differ, which is a fault in forerun.")
    _console.print(f"\n{summary(plain, drafted)}", style="bold")


if __name__ == "__main__":
    try:
        main()
    except ForerunError as error:
        sys.exit(f"forerun: {error}")
