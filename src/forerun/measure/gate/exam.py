"""What a new record asks, and whether an old one suits the model and the flags at hand."""

import hashlib
from pathlib import Path

from forerun.chat.template import chat_template
from forerun.errors import ForerunError
from forerun.load import Checkpoint, choose_forms
from forerun.load.checkpoint import EMBEDDING
from forerun.measure.drafting.lineup import OFF, drafter_sets
from forerun.measure.gate.record import Exam, ExamArm
from forerun.measure.passage import PASSAGE
from forerun.measure.settings import RECORDED, GateSettings, given, one_depth
from forerun.models import trained_context
from forerun.options import Options
from forerun.plan.weights import QuantType, decode
from forerun.speculate.setup import INSTANT

# Open-ended, copied, structured and recalled: each suits the drafters differently.
_QUESTIONS = (
    "Summarise the story of the ferry.",
    "Repeat the last paragraph word for word.",
    "List the people in the story as JSON, each with a name and a job.",
    "Why did the boat sometimes arrive ten minutes early? Explain step by step.",
)
_PROSE = Path(__file__).parent.parent / "quality" / "prose.txt"
_DEPTH = 1100  # tokens: three spans of attention, the fewest whose order of folding shows
_DRAFTERS = ("lookup+recycle", "lookup+recycle+self")
# No machine's own: rows are cheap, so that trees branch, and a draft is far cheaper, so that `self` is asked.
_TARGET = {"seconds_per_byte": 3e-11, "seconds_per_multiply": 2e-12}
_DRAFT = {"seconds_per_byte": 3e-12, "seconds_per_multiply": 2e-14}


def new_exam(checkpoint: Checkpoint, options: Options, settings: GateSettings) -> Exam:
    prompts = _prompts(checkpoint, options, one_depth(settings.depth) or _DEPTH)
    context, trained = max(map(len, prompts)) + settings.max_tokens, trained_context(checkpoint)
    if context > trained:
        raise ForerunError(
            f"the gate needs {context} tokens of context, and {checkpoint.name} reaches {trained}; "
            "lower --depth or --max-tokens"
        )
    sets = drafter_sets(options, settings.drafters or _DRAFTERS)
    if any(len({*names} - {"auto", "window", "self", "mtp", *INSTANT}) > 1 for names in sets.values()):
        raise ForerunError("an arm of the gate names one draft model at most; give each its own --drafters")
    shared = next((i for i, ids in enumerate(zip(*prompts, strict=False)) if len({*ids}) > 1), 0)
    recorded = {name: getattr(options, name) for name in RECORDED}
    return Exam(
        model=checkpoint.name,
        fingerprint=_fingerprint(checkpoint),
        options=recorded | {"weights": _named_weights(checkpoint, options.weights), "context": context},
        costs={
            "version": 1,
            "models": {"target": _TARGET, **dict.fromkeys(("self", "model", "mtp", "eagle"), _DRAFT)},
        },
        max_tokens=settings.max_tokens,
        arms={
            f"{name} x{sequences}": ExamArm(list(drafters), sequences)
            for name, drafters in {OFF: (), **sets}.items()
            for sequences in (1, len(prompts))
        },
        prefix=prompts[0][:shared],
        questions=[prompt[shared:] for prompt in prompts],
    )


def check_suits(exam: Exam, checkpoint: Checkpoint, options: Options, baseline: Path) -> None:
    if exam.fingerprint != _fingerprint(checkpoint):
        raise ForerunError(
            f"{baseline} was saved for another model ({exam.model}); {checkpoint.name} has other "
            "weights, or stores them in another type"
        )
    for name in given(options, among=exam.options):
        if exam.options[name] != getattr(options, name):
            raise ForerunError(
                f"{baseline} was saved with {name}={exam.options[name]}; "
                f"leave out --{name.replace('_', '-')}, or save a new record"
            )


def _prompts(checkpoint: Checkpoint, options: Options, depth: int) -> list[list[int]]:
    """About `depth` tokens that end with the passage, then each question."""
    tokenizer, template = checkpoint.tokenizer, chat_template(checkpoint, options.chat_template)
    tokens = tokenizer.encode_bare(f"{_PROSE.read_text(encoding='utf-8')}\n{PASSAGE}")
    tokens = (tokens * (depth // len(tokens) + 1))[-depth:]
    text = b"".join(map(tokenizer.token_bytes, tokens)).decode(errors="ignore")
    if template is None:
        return [tokenizer.encode(f"{text}{question}\n") for question in _QUESTIONS]
    turns = ([{"role": "user", "content": text + question}] for question in _QUESTIONS)
    return [template.encode(turn, options.chat_template_kwargs) for turn in turns]


def _named_weights(checkpoint: Checkpoint, weights: str) -> str:
    """The type that auto stands for, where it converts any: a later release may choose another."""

    def forms(name: str) -> list[QuantType]:
        return [x.form for x in choose_forms(checkpoint, name)[0].tensors.values()]

    if weights != "auto" or (chosen := forms(weights)) == [x.stored for x in checkpoint.tensors.values()]:
        return weights
    return next((name for name in ("q8", "q4", "bf16") if forms(name) == chosen), weights)


def _fingerprint(checkpoint: Checkpoint) -> str:
    """Of the first row of the embedding and of each layer's matrices. It is part of the stored format."""
    digest = hashlib.sha256()
    for name, weight in sorted(checkpoint.tensors.items()):
        if name == EMBEDDING or (name.startswith("model.layers.") and len(weight.shape) == 2):
            digest.update(decode(weight.read(0, 1), weight.stored).astype("<f4").tobytes())
    return digest.hexdigest()
