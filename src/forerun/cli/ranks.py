"""Under torchrun two processes run one command line, and only rank 0 does what it says."""

import signal

from forerun.options import Options


def follow_if_second(model: str, options: Options, *, outlast_signals: bool = False) -> None:
    """Rank 1 never returns, so it takes no input, port or file that rank 0 needs."""
    if options.devices != "torchrun":
        return
    from forerun.llm import LLM
    from forerun.mesh.transport import own_rank

    if own_rank() == 1:
        if outlast_signals:  # torchrun signals both ranks, and rank 0 needs this one to finish its answers
            for number in (signal.SIGINT, signal.SIGTERM):
                signal.signal(number, signal.SIG_IGN)
        LLM(model, **vars(options))
