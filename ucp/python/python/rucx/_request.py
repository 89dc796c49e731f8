"""An operation that has started, for threads and for tasks."""

import asyncio
import time
from collections.abc import Coroutine, Generator
from operator import attrgetter
from typing import Any, Generic, TypeVar

from rucx._native import Operation
from rucx._reactor import until_over

T_co = TypeVar("T_co", covariant=True)

# For how many seconds at a time a cancelled task holds up its loop, while its buffer is in use.
_GRACE_SLICE = 0.0005


class Request(Coroutine[Any, Any, T_co], Generic[T_co]):
    """An operation that has started. Leave its buffer alone until it is over.

    `wait` for it, `await` it, or give it to `asyncio.create_task`. Each gives the same result any
    number of times. Dropping it cancels a receive that is not over, and lets anything else go on.
    """

    __module__ = "rucx"
    __slots__ = ("_operation", "_tasks")

    # The finalizer runs no Python code, in which Ctrl-C would be raised and lost.
    __del__ = property(attrgetter("_operation.abandon"))

    def __init__(self, operation: Operation[T_co]) -> None:
        self._operation = operation
        # How far each task has got that runs this as its coroutine.
        self._tasks: dict[object, Generator[Any, Any, T_co]] = {}

    def wait(self, timeout: float | None = None) -> T_co:
        """Blocks until it is over, and gives its result or raises its error.

        After `timeout` seconds it is cancelled, and raises `TimedOutError`. Ctrl-C cancels it too.
        """
        return self._operation.wait(timeout)

    def done(self, timeout: float | None = 0) -> bool:
        """Makes progress for up to `timeout` seconds, and says if it is over. It never cancels.

        Once it has said so, the buffer is free and nothing undoes a receive.
        """
        return self._operation.done(timeout)

    def cancel(self) -> None:
        """Undoes a receive that nobody has seen to be over, and takes a send back if it can.

        The buffer is free afterwards: if the peer holds on to it for another second, the endpoint
        is broken. An operation with no buffer goes on.
        """
        self._operation.cancel(Operation.GRACE)

    def __await__(self) -> Generator[Any, Any, T_co]:
        return _steps(self)

    def send(self, value: object, /) -> object:
        """For `asyncio.Task`."""
        task = asyncio.current_task()
        steps = self._tasks.pop(task, None) or _steps(self)
        yielded = steps.send(value)
        self._tasks[task] = steps
        return yielded

    def throw(self, *error: Any) -> object:  # noqa: ANN401
        """For `asyncio.Task`, which may be cancelled before its first step."""
        task = asyncio.current_task()
        steps = self._tasks.pop(task, None)
        if steps is None:
            steps = _steps(self, yields_first=True)
            next(steps)
        yielded = steps.throw(*error)
        self._tasks[task] = steps
        return yielded

    def close(self) -> None:
        """For `asyncio.Task`. It cancels."""
        self._tasks.clear()
        self.cancel()


def _steps(request: Request[T_co], *, yields_first: bool = False) -> Generator[Any, Any, T_co]:
    """The task never yields between taking the result and returning it, so none can be lost."""
    operation = request._operation
    try:
        if yields_first or operation.owes_turn():
            yield
        if not operation.attempt():
            yield from until_over(operation)
    except (GeneratorExit, KeyboardInterrupt, SystemExit):
        operation.cancel(Operation.GRACE)
        raise
    except BaseException:
        deadline = time.monotonic() + Operation.GRACE
        try:
            while operation.interrupt(_GRACE_SLICE) and time.monotonic() < deadline:
                yield
        finally:
            operation.cancel(0)
        raise
    return operation.wait(None)
