"""The pool of recurrent states, which takes memory one state at a time."""

from forerun.plan.batch import Backend


class StatePool:
    def __init__(self, backend: Backend, limit: int) -> None:
        self.limit = limit
        self.size = 0  # states that hold memory
        self._backend = backend
        self._free: list[int] = []

    @property
    def taken(self) -> int:
        return self.size - len(self._free)

    def take(self) -> int:
        """A state; the caller has seen that `taken < limit`."""
        if self._free:
            return self._free.pop()
        self._backend.add_states(1)
        self.size += 1
        return self.size - 1

    def give(self, state: int) -> None:
        self._free.append(state)

    def copy(self, source: int, target: int) -> None:
        self._backend.copy_state(source, target)

    def accept(self, state: int, nodes: list[int]) -> None:
        self._backend.accept(state, nodes)
