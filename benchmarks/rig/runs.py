"""The runs that can be recorded, by name. Tune on rig/ and gpu/, and only score on the others."""

from dataclasses import dataclass, field, replace

from .servers import GPU


@dataclass(frozen=True)
class Run:
    paces: tuple[str, ...] = ("8b",)  # one for each replica
    flags: tuple[str, ...] = ()  # for the engine
    workload: str = "mixed"
    seed: int = 1
    seconds: float = 60
    rate: float = 1.0
    without: tuple[str, ...] = ()
    limits: dict = field(default_factory=dict)  # {tenant: calls in flight, over all replicas}
    priorities: dict = field(default_factory=dict)  # {tenant: priority}; lower goes first
    random_routing: bool = False  # else replicas take turns
    own_replica: str | None = None  # the tenant that has the last replica to itself


def situations(prefix, run):
    """The traffic on which the split is scored."""
    return {
        f"{prefix}/bursts": run,
        f"{prefix}/quiet": replace(run, without=("globex",), seed=run.seed + 1),
        f"{prefix}/two-replicas": replace(run, paces=run.paces * 2, random_routing=True),
    }


def changes(prefix, run):
    """The same calls as `bursts`, after each change that `whatif` predicts."""
    return {
        f"{prefix}/without-globex": replace(run, without=("globex",)),
        f"{prefix}/limit-2": replace(run, limits={"globex": 2}),
        f"{prefix}/low-priority": replace(
            run, flags=("--scheduling-policy", "priority"), priorities={"globex": 10}
        ),
        f"{prefix}/chunks-512": replace(run, flags=("--long-prefill-token-threshold", "512")),
        f"{prefix}/budget-2048": replace(run, flags=("--max-num-batched-tokens", "2048")),
        f"{prefix}/slots-16": replace(run, flags=("--max-num-seqs", "16")),
        f"{prefix}/replicas-2": replace(run, paces=run.paces * 2),
    }


HELD_OUT = {
    "14b": Run(("14b",), seed=11, rate=0.65, seconds=70),
    "small-cache": Run(("8b-small-cache",), seed=21),
    "tiled": Run(("tiled",), workload="assistants", seed=31, rate=0.85),
}
_LONG = Run(seed=41, seconds=700)  # about 5,000 calls
_ON_GPU = Run((GPU,), seed=51, rate=0.8)

RUNS = {
    **situations("rig", Run()),
    "rig/own-replica": Run(("8b", "8b"), own_replica="globex"),
    "rig/slow-replica": Run(("8b", "8b-slow"), without=("globex",), seed=2),
    "long/bursts": _LONG,
    "long/own-replica": replace(_LONG, paces=("8b", "8b"), own_replica="globex"),
}
for _prefix, _run in HELD_OUT.items():
    RUNS |= situations(_prefix, _run) | changes(_prefix, _run)
# There is one GPU, and its engine has neither priorities nor a cap on a prompt's chunk.
for _name, _run in (situations(GPU, _ON_GPU) | changes(GPU, _ON_GPU)).items():
    if len(_run.paces) == 1 and not _name.endswith(("low-priority", "chunks-512")):
        RUNS[_name] = _run
