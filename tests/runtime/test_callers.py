import itertools
import threading
import time

from onnxtrt.runtime.callers import Callers


def call(callers, log):
    if callers.last is not callers.current.token:
        callers.change(take_turns=True)
    callers.called = time.perf_counter()
    log.append(threading.current_thread().name)


def test_threads_in_tight_loops_each_get_long_turns():
    callers, log, barrier = Callers(), [], threading.Barrier(4)

    def loop():
        barrier.wait()
        for _ in range(1000):
            call(callers, log)
            time.sleep(0)  # as freeing a tensor does, this offers Python's lock to the other threads

    threads = [threading.Thread(target=loop) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    changes = sum(first != second for first, second in itertools.pairwise(log))
    assert 3 <= changes < len(log) / 2
    assert not callers.is_alone()


def test_one_thread_is_alone():
    callers = Callers()
    call(callers, [])
    call(callers, [])
    assert callers.is_alone()
