"""The words in which a program for two devices is written. Each records ops, and none of them computes."""

from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass, replace

from forerun.plan.mesh_ops import Choose, Guard, Handshake, Send, Share, When
from forerun.plan.ops import Attention, Op, RopeCache, Tensor


@dataclass(frozen=True)
class Register:
    """Stands for a value that each device holds, and that a backend reads as it launches an op."""

    script: "Script"


class Script:
    """The ops that both devices replay, and their `roles` and `flags`."""

    def __init__(self) -> None:
        self.ops: list[Op] = []
        self.roles, self.flags = Register(self), Register(self)
        self._wanted = self._recorded = When.ALWAYS

    def run(self, *ops: Op) -> None:
        if ops and self._wanted is not self._recorded:
            self._recorded = self._wanted
            self.ops.append(Guard(self._wanted))
        self.ops += ops

    @contextmanager
    def only(self, when: When) -> Iterator[None]:
        """Guards the ops that are recorded inside."""
        outer, self._wanted = self._wanted, when
        try:
            yield
        finally:
            self._wanted = outer


def skip(flags: Register) -> AbstractContextManager[None]:
    """A device whose flag is 1 runs none of the ops inside."""
    return flags.script.only(When.UNSKIPPED)


def on_sender(roles: Register) -> AbstractContextManager[None]:
    return roles.script.only(When.SENDER)


def sync_before_spec(roles: Register, flags: Register) -> None:
    """The handshake: the devices exchange flags, take the roles that `next_roles` gives, and clear them."""
    _on_both(roles, Handshake())


def sync_cache(roles: Register, write: RopeCache, carried: Iterable[Tensor] = ()) -> None:
    """Both devices cache the sender's new keys and values. The `carried` tensors go in the same message."""
    _on_both(roles, Share(tuple(dict.fromkeys(filter(None, (write.k, write.v, *carried))))), write)


def speculative_flash_decode(
    roles: Register, flags: Register, attention: Attention, window: int = 128, tolerance: float = 0.1
) -> Tensor:
    """The sender posts a guess, finishes exact attention, and sets its flag if the guess was close.

    The result is the guess on the receiver, which goes on at once, and each row's choice on the sender.
    """
    guess, exact, choose = guessed(attention, window, tolerance)
    with on_sender(roles):
        roles.script.run(guess)
    _on_both(roles, Send(guess.out))
    with on_sender(roles):
        roles.script.run(exact)
    _on_both(flags, choose)
    return choose.out


def guessed(attention: Attention, window: int, tolerance: float) -> tuple[Attention, Attention, Choose]:
    """The ops that stand in for one attention, and end in its tensor."""
    guess = replace(
        attention, out=replace(attention.out), mask=replace(attention.mask, window=window, prefix=window)
    )
    exact = replace(attention, out=replace(attention.out))
    return guess, exact, Choose(guess.out, exact.out, tolerance, out=attention.out)


def _on_both(register: Register, *ops: Op) -> None:
    with register.script.only(When.ALWAYS):
        register.script.run(*ops)
