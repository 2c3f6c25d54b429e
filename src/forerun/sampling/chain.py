"""A request's samplers in their order, with what they remember of its text."""

from collections.abc import Callable
from functools import partial, reduce
from itertools import pairwise

from forerun.sampling import truncation
from forerun.sampling.candidates import Candidates
from forerun.sampling.dry import Dry, Guesses
from forerun.sampling.mirostat import Mirostat
from forerun.sampling.noise import Stream, next_key, uniforms
from forerun.sampling.order import DEFAULT_ORDER
from forerun.sampling.params import SamplingParams
from forerun.sampling.penalties import Penalties

_COLDEST = 1e-6  # a lower temperature is greedy
_PENALTIES = ("penalties", "dry")
_EDITS = ("bias", *_PENALTIES, "temperature")  # these treat each token alone, and leave none out
_KEEP_THE_BEST = ("top_n_sigma", "top_k", "top_p", "min_p")

# It gets the committed text's key, and for a drafter the guesses since; for the target, None.
Stage = Callable[[Candidates, int, Guesses | None], None]


class SamplerChain:
    """`edits` lead, and give the same before a mask as after it. `cuts` are the rest.

    A greedy chain stops short of its temperature: the best of what it leaves is the token.
    """

    def __init__(
        self, params: SamplingParams, prompt: list[int], vocabulary: int, spell: Callable[[int], bytes]
    ) -> None:
        self._params = params
        names, self.greedy = _active(params, vocabulary)
        self._scale = 1 / params.temperature if params.temperature and "temperature" in names else 1.0
        late = "temperature" in names and set(names[names.index("temperature") :]) & set(_PENALTIES)
        self.scale = 1.0 if late else self._scale  # the values that it leaves are yet to be multiplied by it
        self._penalties = Penalties(params, prompt, vocabulary) if {"bias", "penalties"} & {*names} else None
        self.dry = Dry(params, prompt, spell) if "dry" in names else None
        self.mirostat = Mirostat(params, vocabulary) if "mirostat" in names else None
        self._deviation: float | None = None  # of the target's last logits
        self._joint = ("top_p", "min_p") in pairwise(names)
        if self._joint:
            names.remove("min_p")
        first_cut = next((n for n, name in enumerate(names) if name not in _EDITS), len(names))
        stages = [self._stage(name) for name in names]
        self.edits, self.cuts = stages[:first_cut], stages[first_cut:]

    def observe(self, token: int) -> None:
        if self._penalties:
            self._penalties.observe(token)
        if self.dry:
            self.dry.observe(token)

    def _stage(self, name: str) -> Stage:
        params = self._params
        stages: dict[str, Stage] = {"dry": self._dry, "top_n_sigma": self._top_n_sigma, "xtc": self._xtc}
        if name in stages:
            return stages[name]
        joint_min_p = params.min_p if self._joint else 0
        plain: dict[str, Callable[[Candidates], None]] = {
            "bias": self._bias,
            "penalties": self._penalize,
            "temperature": self._temperature,
            "top_k": partial(truncation.top_k, k=params.top_k or 0),
            "typ_p": partial(truncation.typical, p=params.typical_p),
            "top_p": partial(truncation.top_p, p=params.top_p or 0, min_p=joint_min_p or 0),
            "min_p": partial(truncation.top_p, p=1, min_p=params.min_p or 0),
        }
        run = self.mirostat.truncate if self.mirostat and name == "mirostat" else plain[name]
        return lambda candidates, key, guesses: run(candidates)

    def _bias(self, candidates: Candidates) -> None:
        assert self._penalties
        candidates.edit(self._penalties.biased, self._penalties.bias_lowers)

    def _penalize(self, candidates: Candidates) -> None:
        assert self._penalties
        candidates.apply_scale()
        candidates.edit(self._penalties.penalized, self._penalties.penalties_lower)

    def _temperature(self, candidates: Candidates) -> None:
        candidates.scale = self._scale

    def _dry(self, candidates: Candidates, key: int, guesses: Guesses | None) -> None:
        assert self.dry
        candidates.apply_scale()
        if edit := self.dry.edit(guesses or ()):
            candidates.edit(edit, only_lowers=True)

    def _top_n_sigma(self, candidates: Candidates, key: int, guesses: Guesses | None) -> None:
        if guesses is None:  # a drafter's best few say little of a row's deviation
            self._deviation = truncation.deviation(candidates)
        if self._deviation is not None:
            truncation.within(candidates, self._params.top_n_sigma * self._deviation)

    def _xtc(self, candidates: Candidates, key: int, guesses: Guesses | None) -> None:
        if next(uniforms(reduce(next_key, guesses or (), key), Stream.XTC)) < self._params.xtc_probability:
            truncation.exclude_top_choices(candidates, self._params.xtc_threshold)


def _active(params: SamplingParams, vocabulary: int) -> tuple[list[str], bool]:
    """The samplers that can change the token, and whether the best that they leave is taken."""
    on = {
        "penalties": Penalties.needed(params),
        "dry": Dry.needed(params),
        "temperature": params.temperature != 1,
        "top_n_sigma": params.top_n_sigma > 0,
        "top_k": 0 < (params.top_k or 0) < vocabulary,
        "typ_p": params.typical_p < 1,
        "top_p": params.top_p not in (None, 1),
        "min_p": bool(params.min_p),
        "xtc": params.xtc_probability > 0 and params.xtc_threshold <= 0.5,
    }
    names = ["bias"] if params.logit_bias else []
    names += [name for name in (DEFAULT_ORDER if params.samplers is None else params.samplers) if on[name]]
    if params.mirostat:
        names = [*(name for name in names if name in _EDITS), "mirostat"]
    greedy = "temperature" in names and (params.temperature or 0) < _COLDEST
    if greedy:
        del names[names.index("temperature") :]
        while names and names[-1] in _KEEP_THE_BEST:
            names.pop()
    return names, greedy
