"""Load recorded traffic of real engines, take evidence out of it, and play it again.

    truths = trace("rig/bursts", "traces.jsonl", workers=8)  # on a virtual clock, in a second or two

    calls = [without_timings(call) for call in load("vllm-burst")]
    with replay_server(calls, speed=4) as url:  # on loopback, in real time
        send_all(calls, url, speed=4)

A call is the dict described in tests/recordings/README.md. No function here changes the one it is given.
"""

from .evidence import faster, without_timings, without_usage
from .files import RECORDINGS, filler, first_token_at, load, names
from .fleet import Truth, split_error, trace
from .loopback import CALL_HEADER, replay_server, send_all

__all__ = [
    "CALL_HEADER",
    "RECORDINGS",
    "Truth",
    "faster",
    "filler",
    "first_token_at",
    "load",
    "names",
    "replay_server",
    "send_all",
    "split_error",
    "trace",
    "without_timings",
    "without_usage",
]
