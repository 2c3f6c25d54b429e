"""What a publisher's tokenizer and generation config say about control tokens, and a GGUF file leaves out.

A vocabulary is known by its tokens and not by its architecture, since several architectures share one, and
some models are republished under another architecture.
"""

from collections.abc import Container
from dataclasses import dataclass

# A file has room for one id of each kind, so the others that end a turn are known by their spelling.
_TURN_ENDS = (
    *("<|im_end|>", "<|endoftext|>", "<|end|>"),
    *("<|eot_id|>", "<|eom_id|>", "<|end_of_text|>"),
    *("<end_of_turn>", "<eos>"),
    "<｜end▁of▁sentence｜>",
)
_TURN_STARTS = ("<|im_start|>", "<start_of_turn>")


@dataclass(frozen=True, kw_only=True)
class ControlRules:
    """One vocabulary's control tokens, where they differ from the usual."""

    marks: tuple[str, ...] = ()  # the tokens by which the vocabulary is known
    ends: tuple[str, ...] = ()  # these end a turn too
    not_ends: tuple[str, ...] = ()
    controls: tuple[str, ...] = ()  # files may give them another type
    lstrip: bool = False  # an added token swallows the whitespace before it
    rstrip: bool = False  # and after it
    unstripped: tuple[str, ...] = ()  # but for these

    @property
    def turn_ends(self) -> frozenset[str]:
        return frozenset((*_TURN_ENDS, *self.ends)).difference(self.not_ends)

    @property
    def always_control(self) -> frozenset[str]:
        """Control tokens, whatever type the file gives them."""
        return frozenset((*_TURN_ENDS, *_TURN_STARTS, *self.ends, *self.controls))


_KNOWN = (
    # Harmony (gpt-oss): <|end|> closes one message of several in a turn.
    ControlRules(marks=("<|return|>", "<|call|>"), ends=("<|return|>", "<|call|>"), not_ends=("<|end|>",)),
    # Gemma 4 stops where a tool's result would start. Converters unmark the tokens that a parser must see.
    ControlRules(
        marks=("<|turn>", "<turn|>"),
        ends=("<turn|>", "<|tool_response>"),
        controls=(
            *("<|turn>", "<|think|>", "<|channel>", "<channel|>", "<|tool>", "<tool|>"),
            *("<|tool_call>", "<tool_call|>", "<tool_response|>", '<|"|>'),
        ),
    ),
    # GLM ends a turn by starting the next.
    ControlRules(marks=("[gMASK]", "<|observation|>"), ends=("<|user|>", "<|observation|>")),
    # Kimi K2 and Moonlight
    ControlRules(marks=("<|im_middle|>", "[EOS]"), ends=("[EOS]", "[EOT]")),
    # Nemotron, on Tekken's vocabulary: before its third version, and from then on.
    ControlRules(marks=("<SPECIAL_11>", "<SPECIAL_12>"), ends=("</s>", "<SPECIAL_11>", "<SPECIAL_12>")),
    ControlRules(marks=("<SPECIAL_999>", "<|im_end|>"), ends=("</s>",)),
    # Phi-3 and Phi-3.5
    ControlRules(
        marks=("<|placeholder1|>", "<|assistant|>", "<|end|>"),
        ends=("<|assistant|>",),
        controls=("<|system|>", "<|user|>"),
        rstrip=True,
        unstripped=("<unk>", "<s>", "<|endoftext|>"),
    ),
    # Phi-4
    ControlRules(marks=("<|im_sep|>", "<|dummy_85|>"), lstrip=True, rstrip=True),
    # Phi-4-mini
    ControlRules(
        marks=("<|endofprompt|>", "<|/tool|>", "<|end|>"),
        rstrip=True,
        unstripped=("<|endoftext|>", "<|endofprompt|>"),
    ),
)


def control_rules(vocabulary: Container[str]) -> ControlRules:
    known = (rules for rules in _KNOWN if all(mark in vocabulary for mark in rules.marks))
    return next(known, ControlRules())
