"""What a command refuses, or fails to do."""


class UserError(Exception):
    """Its message is for the user, who sees no traceback."""

    exit_code = 2  # as for a bad option. 1 is a result: a missed SLO, or a server that fails.
