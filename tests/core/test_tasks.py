import asyncio

from headrace.core.tasks import Tasks
from support.waiting import until


async def test_task_that_fails_is_logged_and_started_again(caplog):
    runs = []

    def work():
        runs.append(None)
        assert len(runs) != 2

    async with Tasks() as tasks:
        task = tasks.every(0.001, "the count", work)
        await until(lambda: len(runs) > 3)
    assert task.cancelled()
    assert [each.message for each in caplog.records] == ["the count failed, and starts again"]


async def test_failure_of_a_task_that_runs_once_is_logged(caplog):
    async with Tasks() as tasks:
        await asyncio.wait([tasks.start("the nap", asyncio.sleep("no number"))])
    assert "the nap failed" in caplog.text
