"""What a report says when no call is slow, and what it says of each group."""

import numpy as np

from ..._text import counted, listed, percent
from ..causes import CAUSES, WAIT
from ..groups import Group
from ..lost_time.table import LostTime
from ..lost_time.visits import AFTER, BEFORE
from ..result import Finding
from .troubles import Trouble, Troubles

MIN_GROUP_CALLS = 10  # of a group, for anything to be said of it
_SYMPTOMS = {
    "scheduling": "most calls start promptly, but the slowest wait long in the server's queue",
    "gave_up": "calls time out or are cancelled while they wait for a first token",
    "failing": "calls fail before they are answered",
    "client_lag": "the app's own process delays the calls",
    "within_slo": "within the SLO",
    "too_few": "too few calls for a diagnosis",
}


def diagnose_groups(troubles: Troubles, overall: Group, groups: list[Group]) -> None:
    """Give each its `bound_by` and `diagnosis`: its slow calls' largest cause, else where its time goes."""
    lost = troubles.lost
    group_id = lost.calls["group_id"]
    for key, diagnosed in (group_id, groups), (np.minimum(group_id, 0), [overall]):
        largest, causes, place = troubles.largest_by(key), list(lost.seconds), key % (len(diagnosed) + 1)
        usual = np.argmax([np.bincount(place, lost.seconds[cause].sum(0)) for cause in causes], axis=0)
        late, slowed = (np.bincount(place, lost.slow[part]) for part in (BEFORE, AFTER))
        for number, group in enumerate(diagnosed):
            cause = troubles.all[largest[number]].cause if largest[number] >= 0 else causes[usual[number]]
            symptom = CAUSES[cause].symptom or cause
            if group.misses("all", lost.store.options.slo_share) is False:
                symptom = "within_slo"
            elif symptom in (WAIT, "unknown") and 2 * group.gave_up > late[number] > 0:
                symptom = "gave_up"
            elif symptom == WAIT and slowed[number] > late[number]:
                symptom = "stalls"
            elif symptom == WAIT and 0 < 2 * late[number] < group.requests:
                symptom = "scheduling"
            group.bound_by = symptom if group.requests >= MIN_GROUP_CALLS else "too_few"
            words = _SYMPTOMS.get(group.bound_by) or CAUSES[symptom].headline.removeprefix("{slowed}: ")[:-1]
            group.diagnosis = f"{group.name}: {words}. {_met(group)}".rstrip()


def when_all_is_well(overall: Group, groups: list[Group]) -> Finding | None:
    """None if no SLO judges the calls, though there are enough of them."""
    if overall.requests < MIN_GROUP_CALLS:
        calls = counted(overall.requests, "call")
        evidence = f"{calls}, and a diagnosis needs {MIN_GROUP_CALLS}: collect more traffic."
        about = [group.name for group in groups]
        return Finding(
            kind="too_few",
            about=about,
            headline=f"{listed(about)}: {_SYMPTOMS['too_few']}.",
            evidence=evidence,
        )
    if not _met(overall):
        return None
    return Finding(
        kind="within_slo",
        about=[group.name for group in groups if group.slo["all"].judged],
        headline="Within the SLO.",
        evidence=f"Every tenant that can be judged is within the SLO. In all, {_met(overall)}",
        trace_ids=overall.trace_ids["wait"],
    )


def usual_time(lost: LostTime) -> Trouble:
    """Where most of all the calls' time goes, though none is slow. All kinds of wait count as `queue`."""
    seconds = dict.fromkeys(["unknown", *CAUSES], np.zeros(len(lost.counted)))
    for cause, parts in lost.seconds.items():
        name = "unknown" if cause == "unexplained" else WAIT if CAUSES[cause].symptom == WAIT else cause
        seconds[name] = seconds[name] + parts.sum(0) * lost.counted
    cause = max(seconds, key=lambda name: seconds[name].sum())
    rows = np.flatnonzero(seconds[cause] if seconds[cause].any() else lost.calls["group_id"] >= 0)
    return Trouble(cause, rows, seconds[cause][rows])


def _met(group: Group) -> str:
    slo = group.slo.get("all")
    return (
        f"{percent(slo.share)} of the {counted(slo.judged, 'call')} judged met the SLO."
        if slo and slo.judged
        else ""
    )
