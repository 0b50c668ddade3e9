"""Take the README's pictures. Needs Chromium on PATH, and for Jaeger's what `make e2e` installs.

.venv/bin/python -m tests.e2e.screenshot report|jaeger
"""

import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

from tests.e2e import backends, engines
from tests.e2e.browser import chromium, open_report
from tests.e2e.traffic import SLOTS, instrumented, send_traffic
from tests.e2e.trees import read_trees
from tests.support import recordings

DOCS = Path(__file__).resolve().parents[2] / "docs"
SERVICE = "shop"


def report(picture):
    """The page of a recording of vLLM's scheduler, with its worst period chosen."""
    with TemporaryDirectory() as folder:
        recordings.trace("rig/bursts", Path(folder, "traces.jsonl"), workers=4)
        arguments = ["report", "traces.jsonl", "--ttft-slo", "chat", "--html", "report.html"]
        subprocess.run([sys.executable, "-m", "otel_prefilltap", *arguments], cwd=folder, check=True)
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 1100, "height": 1600}, device_scale_factor=1.5)
            open_report(page, Path(folder, "report.html"))
            page.click("#worst-period")
            last = page.locator("#phase-legend").bounding_box()
            page.screenshot(path=picture, clip={"x": 0, "y": 0, "width": 1100, "height": last["y"] + 32})


def jaeger(picture):
    """A call that queued behind another tenant's burst, in Jaeger's UI."""
    with engines.llamacpp(slots=SLOTS, threads=engines.THREADS_IN_TESTS) as url, backends.jaeger() as backend:
        with instrumented(endpoint=backend.otlp_endpoint, service_name=SERVICE):
            traffic = send_traffic(url)
        trees = read_trees(backend, SERVICE, len(traffic.replies))
        [tree] = [tree for tree in trees if tree.tags["gen_ai.response.id"] == traffic.late[0].id]
        with chromium() as browser:
            page = browser.new_page(viewport={"width": 900, "height": 392}, device_scale_factor=2)
            page.goto(f"{backend.url}/trace/{tree.trace_id}")
            page.add_style_tag(content=".anticon { visibility: hidden }")  # Their font is out of reach.
            page.get_by_text("decode", exact=True).wait_for()
            page.screenshot(path=picture, animations="disabled")


if __name__ == "__main__":
    [_, name] = sys.argv
    {"report": report, "jaeger": jaeger}[name](DOCS / f"{name}.png")
