"""Read each call's truth off an engine's step log.

A step is {"start", "end", "prefills": {reply id: [tokens done before, tokens done now, prompt tokens]},
"preempted": [reply id]}, timed by time.monotonic().
"""

from bisect import bisect
from collections import Counter

MIN_DELAY_S = 0.001  # smaller entries would double a recording's size


def add_truth(calls, steps, started_at):
    """Set `step_log` on the calls that one engine served. `started_at` is when the recording began."""
    names = {call["reply_id"]: call["id"] for call in calls}
    steps = [step for step in steps if step["prefills"] or step["preempted"]]
    began_at, ended_at = {}, {}
    for step in steps:
        for reply_id, (before, now, prompt) in step["prefills"].items():
            began_at.setdefault(reply_id, step["start"])
            if before + now >= prompt:
                ended_at.setdefault(reply_id, step["end"])
    preemptions = Counter(reply_id for step in steps for reply_id in step["preempted"])
    ends = [step["end"] for step in steps]
    for call in calls:
        reply_id, sent_at = call["reply_id"], started_at + call["sent"]
        delays = _prefill_seconds(steps[bisect(ends, sent_at) : bisect(ends, ended_at[reply_id])], sent_at)
        call["step_log"] = {
            "wait": round(began_at[reply_id] - sent_at, 4),
            "prefill": round(ended_at[reply_id] - began_at[reply_id], 4),
            "preemptions": preemptions[reply_id],
            "delayed_by": {
                names[other]: round(seconds, 3)
                for other, seconds in delays.most_common()
                if other != reply_id and other in names and seconds >= MIN_DELAY_S
            },
        }


def _prefill_seconds(steps, since):
    """Share each step's time among its prompts, by their tokens in it."""
    seconds = Counter()
    for step in steps:
        tokens = sum(now for _, now, _ in step["prefills"].values())
        for reply_id, (_, now, _) in step["prefills"].items():
            seconds[reply_id] += (step["end"] - max(step["start"], since)) * now / tokens
    return seconds
