"""What a call under way says of itself."""

import anyio

from otel_prefilltap._tap import lifetime
from tests.support.clients import MOCK_URL, mock_client
from tests.support.server import CHAT, DONE, FINISH, ROLE, serve, token


def snapshot():
    return list(lifetime._calls.get().open)[-1].snapshot()


def test_a_snapshot_has_the_phase_and_the_chunks_so_far_and_changes_nothing(spans):
    with mock_client([ROLE, *[token()] * 3, FINISH, DONE]).stream("POST", MOCK_URL, json=CHAT) as response:
        seen = [snapshot() for _ in response.iter_raw()][:4]

    expected = [("running", "server", None), *(("running", "decode", chunks) for chunks in (1, 2, 3))]
    assert [(call.outcome, call.cuts[-1][0], call.chunks) for call in seen] == expected
    assert (spans.tree()["prefilltap.outcome"], spans.tree()["prefilltap.chunks"]) == ("ok", 3)


def test_a_call_that_waits_for_a_connection_says_so(async_flavour, spans):
    async def scenario(caller):
        holder = await caller.open(server.chat_url)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(caller.post, server.chat_url)
            await anyio.wait_all_tasks_blocked()
            await anyio.sleep(0.1)
            waiting = snapshot()
            await caller.close(holder)
        return waiting

    with serve() as server:
        waiting = async_flavour.run(scenario, limits=async_flavour.package.Limits(max_connections=1))

    assert list(waiting.durations) == ["pool_wait"]


def test_a_call_that_the_app_dropped_is_not_running(spans):
    with mock_client([ROLE, token(), FINISH, DONE]).stream("POST", MOCK_URL, json=CHAT):
        call = list(lifetime._calls.get().open)[-1]
        call.drop()

        assert call.snapshot() is None
