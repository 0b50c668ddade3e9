"""The order in which a reader should meet a report's groups."""

from .._analysis.result import Report


def worst_first(report: Report) -> list[int]:
    """Positions in `report.groups`: those that miss the SLO or fail, by how often; then the slowest."""
    wanted = report.options.slo_share

    def rank(position: int) -> tuple[bool, bool, float, float, float]:
        group = report.groups[position]
        judged = group.slo["all"].share if group.slo else None
        good = 1 - group.unanswered / group.requests if judged is None else judged
        # One slow call is all of a tiny group's calls, and must not push a real problem off the screen.
        is_tiny = group.bound_by == "too_few"
        return good >= wanted, is_tiny, min(good, wanted), -(group.wait.p95 or 0), -(group.total.p95 or 0)

    return sorted(range(len(report.groups)), key=rank)
