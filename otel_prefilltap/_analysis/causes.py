"""Every cause that a second of a call can have, and what a report says of it. A cause is added here.

A row's name is the `kind` of its finding. Its seconds are SQL on the columns of `store.py`, for the time up
to the first token and the time after it. Where we can see an engine, `lost_time/engine.py` then divides the
time at the server anew, and it alone gives seconds to the causes that have no SQL. A new cause that explains
some of a call's own work says so with `part_of`, so that no second is counted twice. Before the first token
that work is `prefill`, or `unknown` where the wait is not split.

A headline may use {whom}, the server or service that the finding is about, {slowed}, who lost time,
{share}, how many of their calls did, and {factor}, by which a replica differs.
A detail may use the names in FACTS, and {hosted}, the name of a hosted API. That of a slow period also has
them as `then[name]` and `usual[name]`. Each of its sentences is left out if one of these is not known.
"""

from collections.abc import Callable
from typing import Any, Literal, NamedTuple

from .._names import ESTIMATED, FROM_MODEL
from .._text import duration, listed, name_of, percent


class Cause(NamedTuple):
    headline: str
    where: str  # ends "20 slow calls lost 2s on average ...", and for a phase, `explain`'s "2s of it ..."
    remedies: str  # names in `remedies.py`
    before: str = "0"
    after: str = "0"
    per: Literal["pool_id", "engine_id", "service", None] = None  # there is a finding for each of these
    detail: str = ""
    is_own_work: bool = False  # what the call would take alone, which is not lost
    part_of: tuple[str, ...] = ()  # the causes of own work that these seconds are taken out of, in turn
    is_always_told: bool = False  # it can be mended by its tenant, so it is told though no call is slow
    symptom: str | None = None  # a group's `bound_by`, where that is not the name of the cause


# How a group feels a wait at the server. `findings/verdict.py` makes it more exact.
WAIT = "queue"
SURELY_NOTICED_SECONDS = 1.0  # of a delay, however long the reply takes
_ESTIMATED = "The split between queue and prefill is an estimate for {estimated} of them."
SHARED_API = "a hosted API is shared with callers that these traces cannot show"
_NO_BLAME = "On {hosted} no tenant is blamed: " + SHARED_API + "."
_FOR_A_TICKET = "For a ticket, one request id is {request_id}."

CAUSES = {
    # Before the server.
    "retries": Cause(
        "{slowed}: calls are refused at first, and lose their time in the SDK's retries.",
        "on earlier attempts and their back-off",
        "retries",
        before="retry_elapsed",
        detail="In all, retries cost them {retries}.",
    ),
    "client_lag": Cause(
        "The app delays its own calls: {whom} is late to send and to read them.",
        "in the app itself, whose process could not run",
        "event_loop",
        before="lag_before_first_token + if(client_lag > 0, unread_wait, 0)",
        after="greatest(client_lag - lag_before_first_token - unread_wait, 0)",
        per="service",
    ),
    "pool": Cause(
        "{slowed}: calls wait inside the app for a free connection (pool-bound).",
        "in the app, waiting for a free connection",
        "pool",
        before="pool_wait",
    ),
    "network": Cause(
        "{slowed}: calls are slow to reach the server (network-bound).",
        "on the network",
        "network",
        before="network",
        is_own_work=True,
    ),
    "model_load": Cause(
        "{slowed}: calls wait for the model to load.", "while the model loaded", "model_load", "model_load"
    ),
    # At the server, as the spans have it.
    "queue": Cause(
        "{slowed}: calls wait in the server's queue before it starts on them (queue-bound).",
        "in the queue",
        "replica prefill_wait",
        before="queue - model_load",
        detail=f"{_ESTIMATED} {_NO_BLAME}",
    ),
    "prefill": Cause(
        "{slowed}: the server takes long to read the prompts (prefill-bound).",
        "in prefill",
        "prefill",
        before="prefill",
        detail="The median prompt has {prompt} tokens. The cache hit rate is {cache_hits}. " + _ESTIMATED,
        is_own_work=True,
    ),
    "unknown": Cause(
        "{slowed}: the time goes to the server, but the traces do not show to which phase.",
        "at the server, which did not show how much was queue and how much was work",
        "stream usage timings",
        before="if(buffered, 0, unsplit)",
        detail=_NO_BLAME,
        is_own_work=True,
    ),
    "decode": Cause(
        "{slowed}: most of the time goes to generating the reply (decode-bound).",
        "in decoding",
        "decode",
        after="decode - least(stall_seconds, decode)",
        detail="A token takes {token} at p50. A chunk takes {chunk} at p50.",
        is_own_work=True,
    ),
    "stalls": Cause(
        "{slowed}: streams stall in the middle of the reply.",
        "in stalls that no traced call explains",
        "lone_stalls",
        after="least(stall_seconds, decode)",
    ),
    "cache_miss": Cause(
        "{slowed}: prompts miss the cache, or wait behind those that do.",  # see `findings/cache_misses.py`
        "to tokens that were sent before",
        "cache_report",
        before="missed_seconds",
        part_of=("prefill", "unknown"),
    ),
    "reasoning": Cause(
        "{slowed}: the model reasons, unseen, before its first token.",
        "to that reasoning, going by their streams' pace",
        "reasoning",
        before="hidden_reasoning",
        detail="The median call has {reasoning} reasoning tokens.",
        part_of=("unexplained", "unseen_load", "unknown", "prefill"),
    ),
    "late_answer": Cause(
        "{slowed}: the first token is reasoning, and the answer comes late.",
        "on reasoning between the two",
        "reasoning",
        # Where tokens come too slowly, it is no help that some of them are reasoning.
        after=f"if(NOT tpot_met OR shown_reasoning < {SURELY_NOTICED_SECONDS}, 0, shown_reasoning)",
        is_own_work=True,
        part_of=("decode",),
        is_always_told=True,
        symptom="reasoning",
    ),
    # At the server, as the calls that shared an engine show it.
    "noisy_tenant": Cause(
        "",  # `findings/crowding.py` writes it
        "behind its calls",
        "tenant_limits priority",
        symptom=WAIT,
    ),
    "no_cause": Cause(
        "No single tenant is the cause. {whom} is full.",
        "behind other calls",
        "replica",
        per="pool_id",
        symptom=WAIT,
    ),
    "slow_replica": Cause(
        "{whom} is {factor} times as slow as the other replicas.",
        "to it, and more traffic does not explain that",
        "slow_replica",
        per="engine_id",
        detail="A token takes {token} there.",
        symptom="decode",
    ),
    "overloaded_replica": Cause(
        "{whom} is overloaded, while the other replicas are not.",
        "in its queue",
        "balance",
        per="engine_id",
        detail="It gets {factor} times as many calls as they do.",
        symptom=WAIT,
    ),
    "slowdown": Cause(
        "{whom} had a slow period: {factor} times as slow as at other times.",
        "to that",
        "slow_engine",
        per="engine_id",
        detail="A first token took {then[wait]} then, against {usual[wait]}. "
        "Each later one took {then[token]}, against {usual[token]}. " + _FOR_A_TICKET,
        symptom="decode",
    ),
    "outside_engine": Cause(
        "Calls to {whom} are delayed outside the engine, before they reach its queue.",
        "beyond the wait that the engine itself reports",
        "gateway",
        per="pool_id",
        symptom=WAIT,
    ),
    "unseen_load": Cause(
        "{whom} is busy with work that these traces do not show.",
        "behind no traced call, while the engine reported a queue or its streams paused",
        "unseen clocks",
        per="pool_id",
        symptom=WAIT,
    ),
    "sampled": Cause(
        "Calls wait on {whom}, but the traces lack too many calls to tell who causes it.",
        "behind calls that were sampled out or are unfinished, so no tenant is blamed",
        "every_call",
        per="pool_id",
        symptom=WAIT,
    ),
    "unknown_replicas": Cause(
        "Calls wait on {whom}, which seems to be several replicas, so no tenant is blamed.",
        "in queues that the traces do not tell apart",
        "name_replicas",
        per="pool_id",
        symptom=WAIT,
    ),
    "unexplained": Cause(
        "Calls to {whom} wait for a first token, and the traces do not show why.",
        "with no traced call in the way and no sign of other clients",
        "usage timings gateway",
        per="pool_id",
        symptom="unknown",
    ),
    # After the server.
    "buffered": Cause(
        "{slowed}: replies arrive all at once, so something is holding the streams back.",
        "before their reply came in one burst",
        "buffering",
        before="if(buffered, unsplit + if(client_lag > 0, 0, unread_wait), 0)",
    ),
    "reader": Cause(
        "{slowed}: the app reads its streams more slowly than the server writes them.",
        "waiting for the app to read the stream",
        "reader",
        before="if(buffered OR client_lag > 0, 0, unread_wait)",
        after="greatest(unread - unread_wait, 0)",
    ),
    # A call that failed loses its own work too. `lost_time/table.py` moves it here.
    "errors": Cause(
        "{slowed}: {share} of their calls fail.",
        "",
        "errors",
        detail="The commonest error was {error}. " + _FOR_A_TICKET,
        symptom="failing",
    ),
}
# `replay` has no pool of connections, so in its traces that wait is told in these words.
POOL_IN_REPLAY = Cause(
    "Replay itself held back {slowed}: at a --limit, or as it fell behind.", "before they were sent", ""
)
# The causes that share the `kind` of another.
KINDS = {"overloaded_replica": "slow_replica", "late_answer": "reasoning"}


def error_name(error: str) -> str:
    return f"HTTP {error}" if error.isdigit() else name_of(error)


def _costs(errors: list[tuple[str, float]]) -> str:
    return listed(f"{duration(seconds)} after {error_name(error)}" for error, seconds in errors)


# What a detail can say of a finding's calls: an SQL aggregate, and how to write its value.
FACTS: dict[str, tuple[str, Callable[[Any], str]]] = {
    "error": ("mode(first_error)", error_name),
    "retries": (
        "(SELECT list((first_error, seconds) ORDER BY seconds DESC) FROM (SELECT first_error, "
        "sum(retry_elapsed) AS seconds FROM chosen WHERE first_error NOT NULL GROUP BY ALL))",
        _costs,
    ),
    "request_id": ("max_by(request_id, total)", name_of),
    "wait": ("median(ttft)", duration),
    "reasoning": ("median(reasoning_tokens)", "{:,.0f}".format),
    "prompt": ("median(input_tokens)", "{:,.0f}".format),
    "cache_hits": ("sum(cached_tokens) / nullif(sum(input_tokens), 0)", percent),
    "token": ("median(per_token) FILTER (NOT from_chunks)", duration),
    "chunk": ("median(per_token) FILTER (from_chunks)", duration),
    "estimated": (f"nullif(avg((source IN ('{ESTIMATED}', '{FROM_MODEL}'))::INT), 0)", percent),
    "gave_up": ("nullif(count(*) FILTER (gave_up), 0)", "{:,}".format),
}
