"""Settles where a model lies: on the CPU, on the GPU, or how much of it on each.

Only the target counts. A placement decides the text, so no draft may change it.
"""

import logging
from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from forerun.errors import ForerunError
from forerun.options import Options, format_size
from forerun.plan.ops import Experts
from forerun.plan.shapes import PAGE
from forerun.plan.split import Side
from forerun.runtime.budget import Demand, cache_limits, measured_budgets, memory_budget, placements
from forerun.runtime.gpus import settled
from forerun.runtime.runner import Model
from forerun.runtime.split import described, shares_within, split_share

_ENOUGH = 8192  # tokens that `auto` keeps room for on the card, unless a context is asked for
_HEAD_BYTES = 140 << 20  # on the card, for a head beside a split model: all but its logits
_RETREAT = 0.9  # of what the card has just failed to hold

_log = logging.getLogger("forerun")


def placed(target: Model, options: Options, *, tried: bool = True) -> Options:
    """With the device, the share and the budgets that `auto` stands for. Unless `tried`, nothing is run."""
    if (options.context or 0) > target.context:
        raise ForerunError(
            f"context is {options.context}, but {target.name} reaches {target.context} tokens; ask for fewer"
        )
    place = placements([target], options)[0]

    def held(where: Options) -> int:
        return min(cache_limits([target], where).pages * PAGE, _wanted(target, options))

    def fitted(on_gpu: Options) -> Options:
        return _fitted(target, replace(on_gpu, _budgets=on_gpu.budgets or measured_budgets(on_gpu)))

    chosen = settled(options, place.plan, place.capacity.rows, held, fitted, tried=tried)
    if options.gpu_layers or options.cpu_experts:
        asked = replace(options, device="cuda")
        if chosen.device != "cuda":
            _log.info("gpu_layers and cpu_experts change nothing here, since no GPU is in use")
        elif split_share(place.plan, asked) != split_share(place.plan, chosen):
            _log.warning(
                "the GPU has no room for that share and %d tokens, so it takes a smaller one; "
                "set a smaller context, or device=cuda",
                _wanted(target, options),
            )
    if options.cpu_experts and chosen.device == "cuda" and not place.plan.ops_of(Experts):
        _log.info("cpu_experts changes nothing, since %s has no experts", target.name)
    return chosen


def planned_placement(target: Model, options: Options) -> str:
    """Where a load would put the model now, or why it could not."""
    try:
        return described(target.plan, placed(target, options, tried=False))
    except ForerunError as error:
        return f"none: {error}"


def retreat(target: Model, models: Sequence[Model], failed: Options, options: Options) -> Options:
    """The next placement to try, once the card has refused these models what its budget allowed."""
    needed = card_need(models, failed)
    budgets = measured_budgets(options)
    card = min(budgets.card, int(_RETREAT * min(needed, memory_budget(failed))))
    _log.warning("the GPU ran out of memory while %s loaded; trying %s", target.name, format_size(card))
    return placed(target, replace(options, _budgets=budgets._replace(card=card)))


def card_need(models: Sequence[Model], options: Options) -> int:
    """The least budget on the card with which `auto` takes this placement."""
    target = models[0]
    needed = Demand(models, options).least(_wanted(target, options), side=Side.CARD)
    if len(models) == 1 and split_share(target.plan, options):  # a head borrows the output matrix
        needed += _HEAD_BYTES + 4 * placements(models, options)[0].capacity.rows * target.plan.vocabulary
    return needed


def _wanted(target: Model, options: Options) -> int:
    return options.context or min(target.context, _ENOUGH)


def _fitted(target: Model, options: Options) -> Options:
    """With the largest share that the card holds."""
    shares = [
        replace(options, gpu_layers=x.layers, cpu_experts=x.experts)
        for x in shares_within(target.plan, options)
    ]
    budget, need = memory_budget(options), cache(lambda i: card_need([target], shares[i]))
    if need(0) <= budget:  # the whole model needs no room for a head, and so may need less than the next
        return shares[0]
    found = bisect_left(range(len(shares)), True, 1, key=lambda i: need(i) <= budget)
    if found == len(shares):
        least = format_size(min(need(0), need(found - 1)))
        raise ForerunError(f"a share of {target.name} needs {least}, and its budget is {format_size(budget)}")
    return shares[found]
