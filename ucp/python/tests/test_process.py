"""Sleep, Ctrl-C, threads, fork and exit."""

import asyncio
import os
import signal
import threading
import time
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import rucx
from support import LONG, Pair, eventually, is_exported, noise, thread_status, worker_on


def receive_in_mode(mode, request):
    return asyncio.run(request) if mode == "asyncio" else request.wait()


def wait_for_ctrl_c(transport, mode):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    pair, buffer = Pair(transport), bytearray(4)
    pair.endpoint.send(0, b"connects")
    pair.far.receive_bytes(0).wait()
    # Nobody takes this one's message, and a second waiter shares the worker.
    threading.Thread(target=pair.far.receive_bytes(9).wait, daemon=True).start()
    receive = pair.far.receive(1, buffer)
    with pytest.raises(KeyboardInterrupt):
        print("waiting", flush=True)
        receive_in_mode(mode, receive)
    assert not is_exported(buffer)
    pair.endpoint.send(1, b"next")
    print(receive_in_mode(mode, pair.far.receive_bytes(1)).data.decode())


def sleeps_unbroken(pid):
    """Whether no Python thread of the process runs at all for 0.3 s, as one that polls would."""

    def look():
        threads = [thread_status(pid, tid) for tid in os.listdir(f"/proc/{pid}/task")]  # noqa: PTH208
        threads = [it for it in threads if not it["Name"].startswith("rucx")]
        return [(it["State"][0], it["voluntary_ctxt_switches"]) for it in threads]

    before = look()
    if any(state != "S" for state, _ in before):
        return False
    time.sleep(0.3)
    return look() == before


@pytest.mark.parametrize("mode", ["blocking", "asyncio"])
def test_a_wait_sleeps_until_ctrl_c_ends_it(spawn, transport, mode):
    peer = spawn(wait_for_ctrl_c, transport, mode)
    assert peer.line() == "waiting"
    eventually(lambda: sleeps_unbroken(peer.process.pid))
    peer.process.send_signal(signal.SIGINT)
    assert peer.finish() == "next"


def test_a_wait_goes_on_after_a_handler_that_returns(pair):
    former = signal.signal(signal.SIGALRM, lambda *_: pair.endpoint.send(1, b"handled").wait())
    try:
        signal.setitimer(signal.ITIMER_REAL, 0.01, 0.5)
        assert pair.far.receive_bytes(1).wait().data == b"handled"
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, former)


def test_threads_that_wait_release_the_gil_and_share_workers(pair):
    def echo(tag):
        for _ in range(100):
            pair.back.send(tag, pair.far.receive_bytes(tag).wait().data).wait()

    def ask(tag):
        for number in range(100):
            data = noise(200_000 if number % 25 == 0 else 8, 1000 * tag + number)
            pair.endpoint.send(tag, data).wait()
            assert pair.near.receive_bytes(tag).wait().data == data

    with ThreadPoolExecutor(6) as threads:
        for job in [threads.submit(role, tag) for role in (echo, ask) for tag in range(3)]:
            job.result()


def test_another_thread_can_cancel_a_wait(pair):
    with ThreadPoolExecutor(1) as threads:
        for receive in (pair.far.receive(1, bytearray(1)), pair.far.receive_bytes(1)):
            waiter = threads.submit(receive.wait)
            time.sleep(0.005)
            receive.cancel()
            assert isinstance(waiter.exception(), rucx.CanceledError)


def fork(transport):
    pair = Pair(transport)
    region, key = pair.share(bytearray(b"kept"))
    receive, address = pair.far.receive(1, bytearray(8)), pair.far.address
    warnings.filterwarnings("ignore", "This process .* is multi-threaded")
    if (child := os.fork()) == 0:
        for use in (receive.wait, region.pack_key, pair.near.flush, pair.endpoint.close):
            with pytest.raises(rucx.UnsupportedError, match="forked child"):
                use()
        worker_on(transport).connect(address).send(1, b"child").wait()
        return
    assert receive.wait().nbytes == 5
    assert os.waitpid(child, 0)[1] == 0
    out = bytearray(4)
    pair.endpoint.get(key, 0, out).wait()
    print(out.decode())


def test_a_forked_child_refuses_what_it_inherits_and_makes_its_own(spawn, transport):
    assert spawn(fork, transport).finish() == "kept"


def exit_in_mid_flight(transport, address):
    global kept
    pair = Pair(transport)
    endpoint = pair.near.connect(address)
    kept = pair, pair.far.receive(5, bytearray(8)), pair.endpoint.send(6, noise(LONG))

    def chatter():
        while True:
            pair.endpoint.send(7, bytearray(100_000))
            pair.far.receive(7, bytearray(100_000)).wait()

    for target in (chatter, pair.near.receive_bytes(8).wait):
        threading.Thread(target=target, daemon=True).start()
    threading.Thread(target=asyncio.run, args=[pair.far.receive_bytes(8)], daemon=True).start()
    time.sleep(0.02)
    endpoint.send(1, b"last words").wait()


def test_the_interpreter_exits_cleanly_with_work_in_flight(spawn, transport):
    with worker_on(transport) as worker:
        assert spawn(exit_in_mid_flight, transport, worker.address).finish() == ""
        assert worker.receive_bytes(1).wait().data == b"last words"
