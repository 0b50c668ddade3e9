import pytest

from otel_prefilltap import _names as names
from otel_prefilltap._analysis.causes import CAUSES
from otel_prefilltap._analysis.remedies import _REMEDIES, advise
from otel_prefilltap._providers import HOSTED
from tests.support.traces import call, spaced


@pytest.mark.parametrize(
    ("engine", "useless"),
    [
        ("ollama", "OLLAMA_MAX_QUEUE"),
        ("ollama", "OLLAMA_FLASH_ATTENTION"),
        ("tgi", "--max-waiting-tokens"),
        ("tgi", "--max-batch-size"),
    ],
)
def test_no_setting_is_advised_that_a_default_server_ignores(engine, useless):
    assert useless not in " ".join(advise(_REMEDIES, engine))


@pytest.mark.parametrize(
    ("remedy", "engine", "words"),
    [
        ("priority", "vllm", "priority, and send priority 10 with calls that can wait"),
        ("priority", "sglang", "value 0, and send priority -1 with calls that can wait"),
    ],
)
def test_a_setting_that_can_backfire_comes_with_its_direction_and_value(remedy, engine, words):
    assert words in advise([remedy], engine)[0]


@pytest.mark.parametrize("name", CAUSES)
def test_every_cause_has_a_remedy(name):
    assert advise(CAUSES[name].remedies.split(), "vllm")


def test_advice_on_the_pool_has_each_librarys_own_setting():
    assert "limit in aiohttp" in advise(["pool"], None)[0]


def test_speculative_decoding_is_not_advised_where_the_server_reports_drafts(report):
    calls = spaced(20, decode=3, attributes={names.ACCEPTANCE_RATE: 0.01, names.ENGINE: "vllm"})

    [change] = report(calls)["findings"][0]["changes"]

    assert "already on, and 1% of its draft tokens" in change and "--speculative" not in change


def test_a_hosted_api_gets_no_engine_setting():
    assert "--" not in " ".join(advise(_REMEDIES, HOSTED))


def test_advice_that_no_model_has_tried_is_marked_as_general(report):
    hogs = [call("globex", n * 100, prefill=3) for n in range(10)]
    changes = report([*hogs, *spaced(10, at=1, queue=2)])["findings"][0]["changes"]

    assert all(change.startswith("General advice: ") for change in changes)
    assert "Limit that tenant" in changes[0] and "--scheduling-policy priority" in changes[1]
