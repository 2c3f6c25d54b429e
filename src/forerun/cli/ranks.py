"""Under torchrun two processes run one command line, and only rank 0 does what it says."""

from forerun.options import Options


def follow_if_second(model: str, options: Options) -> None:
    """Rank 1 never returns, so it takes no input, port or file that rank 0 needs."""
    if options.devices != "torchrun":
        return
    from forerun.engine import Engine
    from forerun.mesh.transport import own_rank

    if own_rank() == 1:
        Engine(model, options)
