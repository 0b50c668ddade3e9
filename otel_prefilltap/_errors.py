"""What a command refuses or fails to do, and the causes of any exception."""

from collections.abc import Collection, Iterator

from ._text import listed, name_of

_MAX_TENANTS_NAMED = 10


class UserError(Exception):
    """Its message is for the user, who sees no traceback."""

    exit_code = 2  # as for a bad option. 1 is a result: a missed SLO, or a server that fails.


class BadValue(UserError, ValueError):
    """One that the Python API can raise too, where a ValueError is promised."""


def check_tenants(present: Collection[str | None], without: Collection[str], *others: str | None) -> None:
    """Refuse options that name a tenant who made none of the calls, or that leave out every tenant."""
    named = sorted(filter(None, present))
    if unknown := [name for name in (*without, *others) if name not in named]:
        known = listed(map(name_of, named), _MAX_TENANTS_NAMED) or "none"
        raise UserError(f"The traffic has no tenant {unknown[0]!r}. It has {known}.")
    if set(present) <= set(without):
        raise UserError("--without leaves no call.")


def causes_of(exception: BaseException | None) -> Iterator[BaseException]:
    """It, then what caused it, and so on."""
    while exception is not None:
        yield exception
        members = getattr(exception, "exceptions", None)  # one for each address of the host
        exception = members[0] if members else exception.__cause__ or exception.__context__
