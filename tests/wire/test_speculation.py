"""Speculative decoding makes several tokens in a step, which must not be taken for a proxy's lumps."""

import pytest

from tests.support.server import DONE, FINISH, token, usage
from tests.support.virtual import Play

STEPS, STEP, ACCEPTED = 10, 0.05, 7


def play(each_step, **figures):
    reads = [(0.1, token()), *((0.1 + n * STEP, each_step) for n in range(1, STEPS + 1))]
    closing = FINISH + usage(completion=1 + STEPS * (ACCEPTED + 1), **figures) + DONE
    return Play([*reads, (reads[-1][0], closing)]).tree()


@pytest.mark.parametrize("each_step", [token("a " * 8), token() * 8], ids=["one chunk", "a chunk a token"])
def test_time_per_token_is_by_the_servers_count(each_step):
    tree = play(each_step, timings={"draft_n": STEPS * 8, "draft_n_accepted": STEPS * ACCEPTED})

    assert tree["prefilltap.tpot"] == pytest.approx(STEP / 8)
    assert tree["prefilltap.speculative.acceptance_rate"] == 7 / 8
    assert "prefilltap.buffered" not in tree


def test_the_same_lumps_with_no_drafts_reported_are_buffering():
    tree = play(token() * 8)

    assert tree["prefilltap.buffered"] is True
    assert "prefilltap.tpot" not in tree
