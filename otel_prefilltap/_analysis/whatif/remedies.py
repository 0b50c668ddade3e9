"""The report's advice: changes with their predicted effects."""

from ..fleet import Fleet
from ..options import Options
from ..store import Store
from .pools import CannotPredict, deploy, list_pools
from .prediction import describe_effect, predict
from .search import best_changes

_MAX_CALLS = 5000  # in each of about 25 runs, which then take under a second together
_MAX_REMEDIES = 3


def rank_remedies(
    store: Store, fleet: Fleet, options: Options, cause: int | None = None, engine_id: int | None = None
) -> list[str] | None:
    """A sentence for each change that would help, the best first, or None if no model fits.

    `cause` is the id of a noisy tenant. The changes are for the replicas of `engine_id`, or for the busiest.
    """
    pools = list_pools(store, fleet)
    pool = next((each for each in pools if any(e.engine_id == engine_id for e in each.engines)), pools[0])
    try:
        deployment = deploy(store, fleet, pool, options, _MAX_CALLS)
    except CannotPredict:
        return None
    # With no tenant to blame, none is to be limited or put last.
    changes = best_changes(deployment, [] if cause is None else [cause])[:_MAX_REMEDIES]
    return [
        f"{each.change.describe(pool.software)}. Predicted: {describe_effect(deployment, each)}."
        for each in (predict(deployment, change) for change in changes)
    ]
