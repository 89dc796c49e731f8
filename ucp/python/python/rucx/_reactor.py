"""Drives a worker on an event loop, for as long as a task there waits for it.

A future here only says that its operation is worth another look. The task takes the result itself.
"""

import asyncio
from collections.abc import Generator
from typing import Any
from weakref import WeakValueDictionary

from rucx._native import Driver, Operation

# By the identities of the loop and the worker. The loop's callbacks keep each one alive.
_reactors: "WeakValueDictionary[tuple[int, int], _Reactor]" = WeakValueDictionary()


class _Reactor:
    """Always has a turn scheduled, or else sleeps on the driver's descriptors."""

    def __init__(
        self, loop: asyncio.AbstractEventLoop, key: tuple[int, int], driver: Driver
    ) -> None:
        self._loop = loop
        self._key = key
        self._driver = driver
        self._waiting: dict[int, list[asyncio.Future[None]]] = {}
        self._is_reading = False
        self._is_scheduled = False
        self._schedule()

    def until_over(self, operation: Operation[object]) -> Generator[Any, Any, None]:
        token = operation.token
        while not operation.watch(self._driver):
            future = self._loop.create_future()
            futures = self._waiting.setdefault(token, [])
            futures.append(future)
            try:
                yield from future
            finally:
                futures.remove(future)
                if not futures:
                    del self._waiting[token]
                if not self._waiting and not self._loop.is_closed():
                    self._schedule()

    def _schedule(self) -> None:
        if not self._is_scheduled:
            self._loop.call_soon(self._turn)
            self._is_scheduled = True

    def _on_readable(self) -> None:
        if not self._is_scheduled:
            self._turn()

    def _turn(self) -> None:
        self._is_scheduled = False
        if not self._waiting:
            self._close()
            return
        try:
            may_sleep, tokens = self._driver.turn()
            if may_sleep and not self._is_reading:
                self._is_reading = True
                for descriptor in self._driver.descriptors:
                    self._loop.add_reader(descriptor, self._on_readable)
        except Exception as error:
            for future in self._pending(list(self._waiting)):
                future.set_exception(error)
            return
        except BaseException:
            # Ctrl-C may have lost the tokens, and the loop can be run again.
            self._wake(list(self._waiting))
            self._schedule()
            raise
        self._wake(tokens)
        if not may_sleep:
            self._schedule()

    def _wake(self, tokens: list[int]) -> None:
        for future in self._pending(tokens):
            future.set_result(None)

    def _pending(self, tokens: list[int]) -> Generator[asyncio.Future[None], None, None]:
        for token in tokens:
            yield from (future for future in self._waiting.get(token, ()) if not future.done())

    def _close(self) -> None:
        del _reactors[self._key]
        if self._is_reading:
            for descriptor in self._driver.descriptors:
                self._loop.remove_reader(descriptor)
        # A traceback may keep this object, and must not keep the worker.
        del self._driver


def until_over(operation: Operation[object]) -> Generator[Any, Any, None]:
    loop = asyncio.get_running_loop()
    key = id(loop), operation.worker_token
    reactor = _reactors.get(key)
    if reactor is None:
        reactor = _reactors[key] = _Reactor(loop, key, operation.driver())
    return reactor.until_over(operation)
