"""The window of futures, on this process's threads."""

import threading
from contextlib import closing

import pytest

from wsikit.errors import WsikitError
from wsikit.interface.progress import SILENT
from wsikit.pipeline.execution.executor import InProcess
from wsikit.pipeline.execution.runtime import Task
from wsikit.pipeline.execution.scheduler import Scheduler, Step, call
from wsikit.pipeline.run_options import RunOptions


@pytest.fixture
def scheduler():
    executor = InProcess(None, RunOptions(workers=0), is_remote=False)
    with closing(Scheduler(executor, SILENT)) as opened:
        yield opened


def echo(_runtime, value):
    if isinstance(value, Exception):
        raise value
    return value


def test_thousands_of_steps_keep_a_bounded_window_and_a_few_threads(scheduler):
    drawn, answers, ahead, threads = 0, [], [], []
    before = threading.active_count()

    def steps():
        nonlocal drawn
        for number in range(3000):
            drawn += 1
            ahead.append(drawn - len(answers))
            threads.append(threading.active_count() - before)
            yield Step(Task(echo, (number,)), answers.append)

    def job():
        yield steps()

    list(scheduler.run([job()]))
    assert sorted(answers) == list(range(3000))
    assert max(ahead) == scheduler.executor.capacity + 1
    assert max(threads) < scheduler.executor.capacity


def test_jobs_answer_in_order_and_only_a_few_are_open_at_once(scheduler):
    started, ended, open_at_once = [], [], []

    def job(number):
        started.append(number)
        open_at_once.append(len(started) - len(ended))
        for _ in range(number % 4):
            yield from call(Task(echo, (number,)))
        ended.append(number)
        return number, threading.current_thread()

    here = threading.current_thread()
    assert list(scheduler.run(map(job, range(50)))) == [(number, here) for number in range(50)]
    assert max(open_at_once) == 3


def test_a_failed_step_stops_its_own_job_and_no_other(scheduler):
    def job(fault):
        answers = []
        try:
            values = (fault if number == 5 else number for number in range(99))
            yield (Step(Task(echo, (value,), ["a.svs"]), answers.append) for value in values)
        except WsikitError as error:
            return str(error), len(answers) < 50
        return len(answers)

    assert list(scheduler.run([job(KeyError("x")), job(5)])) == [("a.svs: KeyError: 'x'", True), 99]


def test_a_cancel_lets_every_open_job_clean_up(scheduler):
    cleaned = []

    def job(number):
        try:
            while True:
                yield from call(Task(echo, (number,)))
        finally:
            cleaned.append(number)

    def cancel():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        list(scheduler.run(map(job, range(9)), cancel))
    scheduler.close()
    assert cleaned == [0, 1, 2]


def test_a_task_on_several_files_does_not_blame_the_first():
    assert str(Task(echo, (), ["a", "a"]).failure("bad")) == "a: bad"
    assert "a, or one of the 2 files" in str(Task(echo, (), ["a", "b", "c"]).failure("bad"))
