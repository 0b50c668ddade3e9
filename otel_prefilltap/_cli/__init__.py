"""The `prefilltap` command: options in, text out."""

import sys
from importlib.util import find_spec

# What each command imports of the `cli` extra, in the order in which --help lists them.
_TO_PRINT = {"click", "rich"}
_TO_ANALYSE = _TO_PRINT | {"duckdb", "numpy"} | ({"backports.zstd"} if sys.version_info < (3, 14) else set())
_TO_SEND = _TO_PRINT | {"anyio", "httptools", "numpy"} | (set() if sys.platform == "win32" else {"uvloop"})
_TO_SIMULATE = _TO_PRINT | {"aiohttp", "anyio", "numpy"}
NEEDS = {
    "demo": _TO_SIMULATE | _TO_ANALYSE | {"openai"},
    "report": _TO_ANALYSE | {"jinja2"},
    "explain": _TO_ANALYSE,
    "whatif": _TO_ANALYSE,
    "probe": _TO_SEND,
    "sweep": _TO_SEND | _TO_ANALYSE | {"jinja2"},
    "replay": _TO_SEND | _TO_ANALYSE,
    "simulate": _TO_SIMULATE,
    "doctor": _TO_PRINT,  # it runs in the app's own environment, which may have no room for the rest
}


def main() -> None:
    # Checked first: commands import lazily, and a load test must not fail only once it has run.
    needed = NEEDS.get(sys.argv[1] if len(sys.argv) > 1 else "", _TO_PRINT)
    if missing := sorted(name for name in needed if not _is_installed(name)):
        sys.exit(
            f"prefilltap needs its 'cli' extra. Not installed: {', '.join(missing)}.\n"
            "  In a clone of otel-prefilltap:  pip install '.[cli]'\n"
            "  From its git URL:               pip install 'otel-prefilltap[cli] @ git+URL'\n"
            f"  For this command alone:         pip install {' '.join(missing)}"
        )

    from .app import app

    app(prog_name="prefilltap")


def _is_installed(name: str) -> bool:
    try:
        return find_spec(name) is not None
    except ModuleNotFoundError:  # the package that it is part of
        return False
