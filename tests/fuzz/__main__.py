"""Fuzz the parsers with atheris.

    python -m tests.fuzz [--seconds 60] [TARGET ...]

The corpus grows in .cache/fuzz/TARGET/. An input that fails is saved beside it; once it is fixed, add a
short form of it to test_findings.py.
"""

import argparse
import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
TARGETS = ("request", "reply", "frames", "call")


def write_dictionary(path):
    """Every short string in the parsers, so that the fuzzer need not guess the keys that they look for."""
    source = "".join(file.read_text() for file in (ROOT / "otel_prefilltap/_wire").rglob("*.py"))
    words = {part for word in re.findall(r'"([\w.:/-]{2,40})"', source) for part in (word, *word.split("."))}
    words |= {"null", "true", "-1", "1e999", "NaN", "[{}]", "9" * 20, "\\\\ud800", "\\x0d\\x0a"}
    lines = [f'"{word}"' for word in words if word] + [f'"\\"{word}\\":"' for word in words]
    path.write_text("\n".join(sorted(lines)) + "\n")


def fuzz(name, seconds):
    import atheris

    with atheris.instrument_imports(include=["otel_prefilltap"]):
        from tests.fuzz import targets

    target, corpus = getattr(targets, name), ROOT / ".cache/fuzz" / name
    corpus.mkdir(parents=True, exist_ok=True)
    for index, seed in enumerate(targets.SEEDS[target]()):
        (corpus / f"seed-{index}").write_bytes(seed)
    write_dictionary(words := corpus.with_suffix(".dict"))
    options = [f"-max_total_time={seconds}", f"-artifact_prefix={corpus}-", f"-dict={words}", "-timeout=10"]
    atheris.Setup([name, str(corpus), *options, "-verbosity=0", "-print_final_stats=1"], target)
    atheris.Fuzz()  # ends the process


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("targets", nargs="*", default=TARGETS, help=", ".join(TARGETS))
    parser.add_argument("--seconds", type=int, default=60, help="for each target")
    options = parser.parse_args()
    if options.seconds < 1 or not set(options.targets) <= set(TARGETS):
        parser.error(f"give --seconds of 1 or more, and targets among: {', '.join(TARGETS)}")
    if len(options.targets) == 1:
        fuzz(options.targets[0], options.seconds)
    command = [sys.executable, "-m", "tests.fuzz", f"--seconds={options.seconds}"]
    failed = [name for name in options.targets if subprocess.run([*command, name], cwd=ROOT).returncode]
    return f"Failed: {', '.join(failed)}" if failed else 0


if __name__ == "__main__":
    sys.exit(main())
