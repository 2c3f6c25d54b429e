"""Who sends and who skips: the state table that a backend follows at each handshake."""

from forerun.errors import ForerunError


def next_roles(roles: tuple[int, int], flags: tuple[int, int]) -> tuple[int, int]:
    """The roles after a handshake, which also clears the flags. A device that skipped hands over.

    A device's role is the one that it sends to, or -1 for the receiver.
    """
    if roles not in ((1, -1), (-1, 0)):
        raise ForerunError(f"roles are (1, -1) or (-1, 0), not {roles!r}")
    match flags:
        case (0, 0):
            return roles
        case (1, 0):
            return (-1, 0)
        case (0, 1):
            return (1, -1)
        case (1, 1):
            raise ForerunError("both devices skipped, so neither holds the main path")
    raise ForerunError(f"flags are two of 0 and 1, not {flags!r}")
