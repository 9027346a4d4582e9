import asyncio

from grpo_cli.system.concurrency import EventLoop


def test_idle_waits_for_all_work_that_can_run_however_many_turns_it_takes():
    loop, events = EventLoop(), []

    async def busy():
        for _ in range(1000):
            await asyncio.sleep(0)
        events.append("busy")
        await asyncio.Event().wait()

    async def waiter(name):
        await loop.idle()
        events.append(name)

    async def all_three():
        blocked = asyncio.create_task(busy())
        await asyncio.gather(waiter("first"), waiter("second"))
        blocked.cancel()

    loop.run(all_three())
    loop.close()
    assert events == ["busy", "first", "second"]
