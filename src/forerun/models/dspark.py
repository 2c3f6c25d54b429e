"""DSpark (DeepSeek, 2026): DFlash, and a light head that corrects each place's logits for the token before.

Its confidence head only says how many guesses to verify. The budget decides that here, so it goes unread.
"""

from forerun.load.forms import no_larger
from forerun.models.reader import CheckpointReader
from forerun.plan.ops import HIDDEN, Activation, Plan, Tensor
from forerun.plan.record import Recorder
from forerun.plan.weights import QuantType, Weight

BASE = "base"  # an input: the logits that the block gave this place
STATE = "state"  # an input, and an output for the place after
_KINDS = ("vanilla", "gated", "rnn")


def markov_plan(reader: CheckpointReader, vocabulary: int, guessed: int) -> Plan | None:
    """From the token before a place to that place's logits. None for DFlash.

    The gated kind also takes the block's HIDDEN of that place, and the recurrent kind its STATE as well.
    """
    reader.skip("confidence_head.")
    if not (rank := reader.count("markov_rank", 0, least=0)):
        return None
    kind, f = str(reader.config.get("markov_head_type") or "vanilla").lower(), Recorder()
    if kind not in _KINDS:
        raise reader.refusal(f"forerun lacks markov_head_type={kind!r:.40}; it runs {', '.join(_KINDS)}")

    def weight(name: str, *shape: int) -> Weight:
        return at_least_q8(reader.weight(f"markov_head.{name}", *shape))

    def linear(name: str, outputs: int, *parts: Tensor) -> Tensor:
        x = f.concat(*parts)
        return f.matmul(x, weight(f"{name}.weight", outputs, x.width), bias=weight(f"{name}.bias", outputs))

    base, x = f.input(BASE, guessed), f.embed(weight("markov_w1.weight", vocabulary, rank))
    outputs: dict[str, Tensor] = {}
    if kind == "gated":
        hidden = f.input(HIDDEN, reader.count("hidden_size"))
        x = f.gated(x, linear("gate_proj", rank, hidden, x), Activation.SIGMOID)
    elif kind == "rnn":
        hidden, state = f.input(HIDDEN, reader.count("hidden_size")), f.input(STATE, rank)
        joint = linear("joint_proj", 3 * rank, state, x, hidden)
        gate, fresh, x = (f.slice(joint, start, start + rank) for start in range(0, 3 * rank, rank))
        fresh, x = (f.elementwise(part, Activation.SOFTCAP) for part in (fresh, x))  # at 1, which is tanh
        outputs[STATE] = f.elementwise(gate, Activation.SIGMOID, times=f.add(state, fresh, -1), plus=fresh)
    return f.finish(f.matmul(x, weight("markov_w2.weight", guessed, rank), base), **outputs)


def at_least_q8(weight: Weight) -> Weight:
    """For a table of tokens, or a matrix whose errors reach the logits undiluted."""
    coarse = weight.form.bits < min(QuantType.Q8.bits, weight.stored.bits)
    return no_larger(weight, QuantType.Q8) if coarse else weight
