import multiprocessing
import os
import signal
import threading
import time
from pathlib import Path

fork = multiprocessing.get_context("fork")


def run_in_child(function):
    results = fork.SimpleQueue()
    child = fork.Process(target=lambda: results.put(function()))
    child.start()
    child.join(30)
    assert child.exitcode == 0
    return results.get()


def wait_until(condition):
    deadline = time.monotonic() + 10
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.01)
    return condition()


def test_lock_excludes_its_own_process_and_others(storage):
    lock = storage.locks.acquire("run")
    assert storage.locks.acquire("run") is None
    assert storage.locks.is_held("run")
    assert run_in_child(lambda: (storage.locks.acquire("run"), storage.locks.is_held("run"))) == (None, True)
    assert not storage.locks.is_held("another run")
    lock.release()
    assert not storage.locks.is_held("run")
    assert run_in_child(lambda: storage.locks.acquire("run") is not None)


def test_second_release_does_not_affect_the_next_holder(storage):
    first = storage.locks.acquire("run")
    first.release()
    second = storage.locks.acquire("run")
    first.release()
    del first
    assert storage.locks.is_held("run")
    second.release()


def test_garbage_collected_lock_is_released(storage):
    for _ in range(200):
        assert storage.locks.acquire("run") is not None
    assert wait_until(lambda: run_in_child(lambda: not storage.locks.is_held("run")))


async def test_lock_released_on_the_event_loop_can_be_reacquired_immediately(storage):
    for _ in range(50):
        (await storage.run(storage.locks.acquire, "run")).release()
    assert not storage.locks.is_held("run")


def test_neither_closing_nor_a_forked_child_releases_a_lock(storage):
    lock = storage.locks.acquire("run")
    run_in_child(lambda: (lock.release(), storage.close()))
    storage.close()
    assert run_in_child(lambda: storage.locks.is_held("run"))


def test_lock_ends_with_its_process_while_a_forked_child_survives(storage):
    orphan_pids = fork.SimpleQueue()

    def hold_lock():
        _lock = storage.locks.acquire("run")
        if orphan_pid := os.fork():
            orphan_pids.put(orphan_pid)
        time.sleep(60)

    holder = fork.Process(target=hold_lock)
    holder.start()
    orphan_pid = orphan_pids.get()
    try:
        assert storage.locks.is_held("run")
        holder.kill()
        assert wait_until(lambda: storage.locks.acquire("run") is not None)
    finally:
        holder.kill()
        os.kill(orphan_pid, signal.SIGKILL)


def test_is_held_never_makes_an_acquire_fail(storage):
    has_polled, done = fork.Event(), fork.Event()

    def poll_lock():
        while not done.is_set():
            storage.locks.is_held("run")
            has_polled.set()

    pollers = [fork.Process(target=poll_lock), threading.Thread(target=poll_lock)]
    for poller in pollers:
        poller.start()
        has_polled.wait()
        has_polled.clear()
    try:
        for _ in range(300):
            lock = storage.locks.acquire("run")
            assert lock is not None
            lock.release()
    finally:
        done.set()
        for poller in pollers:
            poller.join()


def test_racing_processes_never_hold_one_lock_together(storage, project):
    counter = project / "counter"
    counter.write_text("0")

    def increment_counter():
        for _ in range(100):
            while (lock := storage.locks.acquire("counter")) is None:
                pass
            counter.write_text(str(int(counter.read_text()) + 1))
            lock.release()

    processes = [fork.Process(target=increment_counter) for _ in range(4)]
    for process in processes:
        process.start()
    for process in processes:
        process.join()
    assert counter.read_text() == "400"


def test_a_thousand_locks_need_one_descriptor_and_leave_no_file(storage, project):
    descriptor_count = len(list(Path("/dev/fd").iterdir()))
    locks = [storage.locks.acquire(f"run {number}") for number in range(1000)]
    assert len(list(Path("/dev/fd").iterdir())) <= descriptor_count + 1
    for lock in locks:
        lock.release()
    assert {path.name for path in project.rglob("*") if path.is_file()} <= {".gitignore"}
