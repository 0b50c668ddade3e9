"""Run the HTTP libraries' own client tests with us off and on, and compare the results.

    python -m tests.upstream [--work-dir .cache/upstream] [requests] [aiohttp] [httpx]

Each library gets an environment of its own, with its newest release and that release's sdist. It exits with 1
if any test has another result with us on.
"""

import argparse
import json
import os
import subprocess
import sys
import tarfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).resolve().parents[2]


class Suite(NamedTuple):
    requirements: str
    tests: str  # patterns in the sdist's tests folder
    options: tuple[str, ...] = ()


# Install no uvloop or aiodns: they open sockets in C, past the guard in plugin.py.
SUITES = {
    "requests": Suite(
        "requests[socks] pytest-httpbin pytest-mock trustme",
        "test_adapters.py test_hooks.py test_lowlevel.py test_requests.py",
        ("-k", "not test_connect_timeout and not test_total_timeout_connect and not test_proxy_error"),
    ),
    "aiohttp": Suite(
        "aiohttp brotli freezegun pytest-mock trustme zlib_ng isal backports.zstd;python_version<'3.14'",
        "test_client_*.py test_connector.py test_streams.py test_tracing.py",
        ("-m", "not internal and not dev_mode"),
    ),
    "httpx": Suite(
        "httpx[brotli,http2,socks,zstd] chardet<6 trio trustme uvicorn",
        "client test_api.py test_auth.py test_decoders.py test_exceptions.py test_timeouts.py",
        ("-m", "not network"),
    ),
}
# In the last mode every POST is taken for an LLM call, since the tests make no real one.
MODES = ("off", "on", "every-post")


def install(name, folder):
    """Return the environment's Python, and the sdist's root."""
    python = folder / "venv/bin/python"
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    pip = [python, "-m", "pip", "--quiet", "--disable-pip-version-check"]
    subprocess.run([*pip, "install", ROOT, "pytest", *SUITES[name].requirements.split()], check=True)
    version = subprocess.check_output([python, "-c", f"import {name}; print({name}.__version__)"], text=True)
    release = f"{name}-{version.strip()}"
    if not (folder / release).exists():
        wanted = release.replace("-", "==")
        subprocess.run(
            [*pip, "download", "--no-deps", "--no-binary", name, "--dest", folder, wanted], check=True
        )
        with tarfile.open(folder / f"{release}.tar.gz") as sdist:
            # Only the tests and a file that requests' upload, so that they import the installed library.
            wanted_paths = (f"{release}/tests/", f"{release}/requirements-dev.txt")
            tests = [member for member in sdist if member.name.startswith(wanted_paths)]
            sdist.extractall(folder, tests, filter="data")
        (folder / release / "pytest.ini").write_text("[pytest]\n")
    return python, folder / release


def run(suite, python, sdist, mode):
    results = sdist / f"{mode}.json"
    results.unlink(missing_ok=True)
    tests = sorted(path for pattern in suite.tests.split() for path in (sdist / "tests").glob(pattern))
    command = [python, "-m", "pytest", "-p", "plugin", *suite.options, *tests]
    env = {"PATH": os.environ["PATH"], "PYTHONPATH": str(Path(__file__).parent), "PREFILLTAP_MODE": mode}
    with results.with_suffix(".log").open("w") as log:
        subprocess.run(command, cwd=sdist, env=env, stdout=log, stderr=log)
    return json.loads(results.read_text())


def compare(name, folder):
    """Print each mode's results, and return whether we made no difference."""
    python, sdist = install(name, folder)
    runs = {mode: run(SUITES[name], python, sdist, mode) for mode in MODES}
    baseline = runs["off"]["outcomes"]
    is_same = "passed" in baseline.values() and runs["every-post"]["calls"] > 0
    for mode, found in runs.items():
        counts = ", ".join(
            f"{count} {kind}" for kind, count in Counter(found["outcomes"].values()).most_common()
        )
        print(f"{sdist.name}, {mode}: {counts}; {found['calls']} calls traced", flush=True)
        differing = [test for test in baseline if found["outcomes"].get(test) != baseline[test]]
        for problem in differing + found["warnings"]:
            print(f"  {problem} (see {sdist / mode}.log)")
            is_same = False
    return is_same


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("libraries", nargs="*", default=list(SUITES))
    parser.add_argument("--work-dir", type=Path, default=ROOT / ".cache/upstream")
    options = parser.parse_args()
    if not set(options.libraries) <= SUITES.keys():
        parser.error(f"choose among: {', '.join(SUITES)}")
    failed = [name for name in options.libraries if not compare(name, options.work_dir.resolve() / name)]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
