"""The HTML pages in a real Chromium, at the width of a desktop and of a phone."""

import base64
import json
import random
import re
import shlex
from datetime import datetime, timezone
from types import SimpleNamespace

import httpx
import pytest
from click.testing import CliRunner
from google.protobuf.json_format import ParseDict
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from playwright.sync_api import expect

from otel_prefilltap._cli import explain
from otel_prefilltap._show.html import periods
from otel_prefilltap._show.html.render import render
from otel_prefilltap._show.tables import Table, slo_share
from otel_prefilltap._text import duration, escape_controls
from tests.e2e.browser import DESKTOP, PHONE, chromium, open_report
from tests.e2e.programs import wait_for
from tests.show.samples import HOSTILE, crowd, hostile_calls
from tests.support.traces import EPOCH_S, bursts, call, otlp, spaced, timed_out

expect.set_options(timeout=30_000)  # for a busy machine


@pytest.fixture(scope="module")
def browser():
    with chromium() as launched:
        yield launched


@pytest.fixture(params=[DESKTOP, PHONE], ids=["desktop", "phone"])
def page(request, browser):
    """Any error in a script, any request, and any overflow to the side fails the test."""
    with browser.new_context(**request.param) as context:
        page, problems = context.new_page(), []
        page.on("pageerror", problems.append)
        page.on("console", lambda message: problems.append(message.text))
        page.on("dialog", problems.append)
        page.on("request", lambda sent: sent.url.startswith("file:") or problems.append(sent.url))
        yield page
        assert not problems
        assert page.evaluate("document.documentElement.scrollWidth") <= request.param["viewport"]["width"]


@pytest.fixture
def show(page, run, write, tmp_path):
    def show(*arguments):
        arguments = [write(argument) if isinstance(argument, list) else argument for argument in arguments]
        run(*arguments, "--html", tmp_path / "report.html")
        open_report(page, tmp_path / "report.html")

    return show


def column(page, field, table="#groups"):
    return page.locator(f"{table} .tabulator-cell[tabulator-field='{field}']")


def tile(page, label):
    return page.locator("#tiles div", has=page.get_by_text(label, exact=True)).locator("b")


def time_at(seconds):
    return datetime.fromtimestamp(EPOCH_S + seconds, timezone.utc).isoformat()


def incident():
    """Ten minutes of varied calls, of which those in half a minute queue."""
    rng = random.Random(0)
    return [
        call(f"t{n % 3}", n / 2, prefill=rng.uniform(0.02, 0.3), queue=rng.uniform(1, 4) * (600 <= n < 660))[
            :1
        ]
        for n in range(1200)
    ]


def test_any_of_500_tenants_is_found_with_who_delayed_it(page, show):
    show(crowd(500), "--ttft-slo", "chat")
    page.fill("#search", "T-0418")

    expect(column(page, "name")).to_have_text(["tenant-0418"])
    expect(column(page, "delay")).to_contain_text(["bulk"])
    column(page, "name").click()
    expect(page.locator("#blame .bars")).to_contain_text("bulk")
    expect(column(page, "tenant", "#slow-calls").first).to_have_text("tenant-0418")

    everyone = page.locator("[data-about]:visible").first
    everyone.click()
    expect(everyone.locator("p")).to_contain_text(re.compile(r"(tenant-\d+, ){20}"))


def test_tenants_are_worst_first_and_can_be_sorted(page, show):
    show([*spaced(30, "many"), *spaced(12, "slow", queue=2), *spaced(11, "few")], "--ttft-slo", "chat")

    expect(page.locator("#slo")).to_contain_text("first token within 500ms, for 95% of calls")
    expect(column(page, "slo_met")).to_have_text(["0.0% ✗", "100% ✓", "100% ✓"])
    page.locator("#groups .tabulator-col[tabulator-field='calls']").click()
    expect(column(page, "name")).to_have_text(["many", "slow", "few"])


def test_whom_a_tenant_waited_behind_is_seen_without_scrolling_sideways(page, show):
    show(bursts(), "--ttft-slo", "chat")
    box = column(page, "delay").last.locator("span").bounding_box()

    assert box["x"] + box["width"] <= page.viewport_size["width"]


def test_failures_that_the_slo_cannot_judge_are_drawn_as_failures(page, show):
    show([timed_out(at=at) for at in range(20)], "--ttft-slo", "chat")

    expect(page.locator("#traffic")).to_contain_text("failed")
    expect(page.locator("#measure")).to_be_hidden()


def test_the_figures_of_a_period_are_those_of_a_report_on_that_period(page, show, write, report):
    path = write(incident())
    show(path, "--ttft-slo", "chat")
    expect(page.locator("#worst-period")).to_contain_text(f"{time_at(300)[11:19]} to {time_at(330)[11:19]}")
    page.click("#worst-period")
    expect(tile(page, "met SLO")).to_have_text("0.0% ✗")

    page.select_option("#first-step", label=time_at(200)[11:19])
    exact = report(path, "--ttft-slo", "chat", "--since", time_at(200), "--until", time_at(329.9))
    expect(tile(page, "calls")).to_have_text(str(exact["requests"]))
    expect(tile(page, "met SLO")).to_have_text(f"{slo_share(exact['overall']['slo']['all']['share'])} ✗")
    for statistic in ("p50", "p95"):
        expect(tile(page, f"TTFT {statistic}")).to_have_text(duration(exact["overall"]["ttft"][statistic]))
    shown = dict(zip(*(column(page, key).all_inner_texts() for key in ("name", "ttft_p95.1")), strict=True))
    assert shown == {tenant: duration(group["ttft"]["p95"]) for tenant, group in exact["of"].items()}

    page.click("#whole-period")
    expect(tile(page, "calls")).to_have_text("1,200")


def test_a_drag_or_a_tap_on_the_timeline_chooses_the_steps_under_it(page, show):
    show(incident())
    chart = page.locator("#traffic .u-over")
    chart.scroll_into_view_if_needed()
    box = chart.bounding_box()
    left, right = (box["x"] + box["width"] * seconds / 600 for seconds in (302.5, 327.5))
    if page.viewport_size == PHONE["viewport"]:
        page.touchscreen.tap(left, box["y"] + 20)
        expect(tile(page, "calls")).to_have_text("10")
        session, right = page.context.new_cdp_session(page), box["x"] + box["width"] * 447.5 / 600
        for kind, x in ("touchStart", left), ("touchMove", (left + right) / 2), ("touchMove", right):
            session.send(
                "Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": box["y"] + 20}]}
            )
        session.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
        calls = "300"
    else:
        page.mouse.move(left, box["y"] + 20)
        page.mouse.down()
        page.mouse.move(right, box["y"] + 20, steps=3)
        page.mouse.up()
        calls = "60"

    expect(page.locator("#first-step :checked")).to_have_text(time_at(300)[11:19])
    expect(tile(page, "calls")).to_have_text(calls)


# The text of which some lies outside a box that hides what overflows it. A box that scrolls hides nothing.
CUT_TEXT = """() => {
  const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT), cut = [];
  for (let node; (node = walker.nextNode()); ) {
    const range = document.createRange();
    range.selectNodeContents(node);
    const text = range.getBoundingClientRect();
    if (!node.data.trim() || !text.width || !node.parentElement.checkVisibility()) continue;
    for (let box = node.parentElement; box; box = box.parentElement) {
      const {overflowX} = getComputedStyle(box), edges = box.getBoundingClientRect();
      const scrolls = overflowX === "auto" || box.matches(".tabulator-header-contents");
      if (scrolls && !box.matches("dialog")) break;
      if (overflowX === "visible") continue;
      const isTooLow = !scrolls && text.bottom > edges.bottom + 1;
      if (text.left < edges.left - 1 || text.right > edges.right + 1 || isTooLow) cut.push(node.data);
      break;
    }
  }
  return cut;
}"""


def test_no_text_is_cut(page, show):
    calls = bursts()
    for parent, *_ in calls:
        parent["attributes"]["prefilltap.tenant"] += "-international-holdings-eu-west-production"
    show(calls, "--ttft-slo", "chat")
    column(page, "name").first.click()
    for summary in page.locator("#details summary").all():
        summary.click()
    expect(page.locator("#details .tabulator-table")).to_have_count(4)

    assert page.evaluate(CUT_TEXT) == []
    why = column(page, "why", "#slow-calls").first.bounding_box()
    assert why["x"] + why["width"] <= page.viewport_size["width"]
    for row in page.locator("#slow-calls .choosable").all():
        row.press("Enter")
        assert page.evaluate(CUT_TEXT) == []
        page.get_by_role("button", name="Close").click()


def test_the_check_for_cut_text_finds_some(page, show):
    show(bursts())
    page.add_style_tag(content=".tabulator-cell { white-space: nowrap !important }")

    assert any("first token" in text for text in page.evaluate(CUT_TEXT))


def test_a_bar_that_runs_past_the_axis_is_marked(page, show):
    show([call("globex", prefill=2, decode=30), call("acme", 1.5, queue=0.5, decode=30)])
    column(page, "tenant", "#slow-calls").get_by_text("acme").click()

    expect(page.locator("#call .earlier")).to_have_count(1)
    expect(page.locator("#call .later")).to_have_count(2)


def test_a_chosen_tenant_comes_into_view_and_is_in_the_address_with_the_period(page, show):
    show(incident(), "--ttft-slo", "chat")
    page.click("#worst-period")
    column(page, "name").get_by_text("t1").click()
    expect(page.locator("#blame")).to_be_in_viewport(ratio=0.99)

    page.reload()

    expect(page.locator("#every-group")).to_contain_text("t1")
    expect(tile(page, "calls")).to_have_text("20")
    page.evaluate("location.hash = 'only=t2&from=nonsense'")
    expect(tile(page, "calls")).to_have_text("400")


def test_slow_calls_that_the_page_lacks_are_counted_with_a_command(page, show, write, monkeypatch):
    monkeypatch.setattr("otel_prefilltap._show.html.report._SIZE_LIMITS", [(10, 1)])
    path = write([*spaced(5, "worst", queue=9), *spaced(3, "it's $HOME", at=7, queue=2), *spaced(4, "well")])
    show(path, "--ttft-slo", "chat")
    column(page, "name").get_by_text("well").click()
    expect(page.locator("#slow-count")).to_have_text("0 of 4 calls missed the SLO.")
    expect(page.locator("#slow-calls")).to_be_hidden()

    column(page, "name").get_by_text("HOME").click()

    expect(page.locator("#slow-count")).to_contain_text("3 of 3 calls missed the SLO. The page holds none")
    arguments = shlex.split(page.locator("#slow-count code").inner_text())[2:]
    assert "first token took 2.06s" in CliRunner().invoke(explain.command, [*arguments, str(path)]).stdout


def test_with_too_many_calls_to_hold_a_percentile_is_a_range_and_says_so(page, show, monkeypatch):
    monkeypatch.setattr(periods, "_MAX_CALLS", 100)
    show(incident())
    expect(page.locator("#ranges")).to_be_hidden()
    page.select_option("#first-step", label=time_at(200)[11:19])

    expect(tile(page, "calls")).to_have_text("800")
    expect(tile(page, "TTFT p95")).to_have_text(re.compile(r"^\d+ms to \d\.\d\ds$"))
    expect(page.locator("#ranges")).to_contain_text(f"--since {time_at(200)[:19]}")


def test_a_slow_call_opens_to_what_explain_says(page, show, write):
    path = write(bursts())
    show(path)
    column(page, "name").get_by_text("acme").click()
    page.locator("#slow-calls .choosable").first.press("Enter")
    dialog = page.locator("#call")
    trace_id = dialog.locator(".trace").first.inner_text()
    [explained] = json.loads(
        CliRunner().invoke(explain.command, [str(path), "--trace", trace_id, "--json"]).stdout
    )["calls"]

    expect(dialog).to_contain_text(" ".join(explained["sentences"]))
    expect(dialog.locator("td .trace")).to_have_text([it["trace_id"] for it in explained["delayed_by"][:6]])
    assert dialog.locator(".track .queue").first.bounding_box()["width"] > 100


def test_a_trace_in_a_finding_says_whose_it_is_and_leads_into_jaeger(page, show, jaeger):
    spans = [span | {"service": "page"} for spans in bursts() for span in spans]
    request = otlp(spans, spell_id=lambda text: base64.b64encode(bytes.fromhex(text)).decode())
    body = ParseDict(request, ExportTraceServiceRequest()).SerializeToString()
    httpx.post(f"{jaeger.otlp_endpoint}/v1/traces", content=body).raise_for_status()
    window = {"start": EPOCH_S * 10**6, "end": (EPOCH_S + 100) * 10**6}
    wait_for(
        lambda: sum(len(trace["spans"]) for trace in jaeger.traces("page", **window)) >= len(spans),
        "Jaeger to store the spans",
    )
    show("--jaeger", jaeger.url, "--service", "page", "--since", time_at(-1), "--until", time_at(100))

    example = page.locator("[data-trace]").first
    expect(example).to_contain_text(re.compile("A call of (acme|initech|globex)"))
    example.locator("button").click()
    with page.context.expect_page() as opened:
        page.locator("#call a").first.click()
    expect(opened.value.get_by_text("prefill", exact=True).first).to_be_attached(timeout=60_000)
    trace_id = example.get_attribute("data-trace")
    assert trace_id.lstrip("0") in opened.value.url
    found = CliRunner().invoke(explain.command, ["--jaeger", jaeger.url, "--trace", trace_id, "--json"])
    expect(page.locator("#call")).to_contain_text(json.loads(found.stdout)["calls"][0]["sentences"][0])


def test_names_are_whole_and_stay_text(page, show, write):
    path = write(hostile_calls())
    show(path, "--compare", path)
    assert set(column(page, "name").all_text_contents()) == set(map(escape_controls, HOSTILE))
    for name in HOSTILE:
        column(page, "name").get_by_text(escape_controls(name), exact=True).click()
        column(page, "tenant", "#slow-calls").first.click()
        page.get_by_role("button", name="Close").click()
    for summary in page.locator("#details summary").all():
        summary.click()

    expect(page.locator("#details .tabulator-table")).to_have_count(4)
    expect(page.locator("img, a")).to_have_count(0)


def test_a_comparison_names_its_baseline_and_sets_worse_apart(page, show, write):
    before = write([*spaced(20), *spaced(20, "globex")], "before.jsonl")
    show([*spaced(20), *spaced(20, "globex", queue=2)], "--compare", before)
    verdicts = column(page, "1", "#comparison").locator("b")

    expect(page.locator("#comparison")).to_contain_text(
        re.compile(r"before\.jsonl.*60ms→2\.06s \(\+2\.00s\)")
    )
    expect(page.locator("#comparison .bad")).to_have_text([re.compile("^Worse than the baseline: globex")])
    expect(verdicts).to_have_text(["WORSE", "no change"])
    assert len({it.evaluate("it => getComputedStyle(it).color") for it in verdicts.all()}) == 2


@pytest.mark.parametrize(
    "calls", [[call(queue=1)], [timed_out()], spaced(20, server=3), [call(queue=1), call(at=4e7)]]
)
def test_a_page_with_little_to_draw_still_works(calls, page, show):
    show(calls, "--ttft-slo", "chat")
    column(page, "tenant", "#slow-calls").first.click()

    expect(tile(page, "calls")).to_have_text(str(len(calls)))
    expect(page.locator("#call")).to_contain_text("acme")


def test_a_name_stays_in_view_when_its_table_is_scrolled_sideways(page, show):
    show(bursts(), "--ttft-slo", "chat")
    page.locator("#groups .tabulator-tableholder").evaluate("holder => holder.scrollLeft = 500")

    assert column(page, "name").first.bounding_box()["x"] >= 0


def test_a_swipe_that_begins_on_a_chart_scrolls_the_page(page, show):
    show(bursts())
    chart = page.locator("#timeline .u-over")
    chart.scroll_into_view_if_needed()
    box, before = chart.bounding_box(), page.evaluate("scrollY")
    x, y = box["x"] + 50, box["y"] + box["height"] - 10
    if page.viewport_size == PHONE["viewport"]:
        session = page.context.new_cdp_session(page)
        for kind, rise in [("touchStart", 0), *(("touchMove", rise) for rise in range(20, 160, 20))]:
            session.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [{"x": x, "y": y - rise}]})
    else:
        page.mouse.move(x, y)
        page.mouse.wheel(0, 150)

    wait_for(lambda: page.evaluate("scrollY") > before + 50, "the page to scroll")
    expect(page.locator("#whole-period")).to_be_disabled()


def test_the_page_spells_figures_as_the_terminal_does(page, show):
    show([call()])
    rng = random.Random(0)
    times, shares = [10 ** rng.uniform(-5, 5) for _ in range(500)], [n / 2000 for n in range(2001)]

    assert page.evaluate("times => times.map(duration)", times) == list(map(duration, times))
    assert page.evaluate("shares => shares.map(sloShare)", shares) == list(map(slo_share, shares))


def test_the_labels_of_a_log_axis_do_not_overlap_and_flags_do_not_break(page, tmp_path):
    steps = [1, 2, 3, 4, 5, 6, 8, 10, 12, 16, 1000, 1024, 1100, 16_000]
    line = {"name": "128 tokens", "points": [(step, step / 100) for step in steps], "dotted": []}
    titles = dict.fromkeys(["title", "caption", "x_title", "y_title"], "")
    html = render(
        "plots.html",
        title="sweep",
        summary="",
        warnings=[],
        findings=SimpleNamespace(
            goal="",
            changes=[f"{'word ' * count}--max-num-batched-tokens 2048." for count in range(30)],
            tables=lambda: [Table("", ["heading"] * 30, [["cell"] * 30])],
        ),
        verdicts=[],
        charts=[titles | {"lines": [line], "in_seconds": True, "slo": 0.5}],
        bars={"a": {"queue": 1}},
        phases=["queue"],
        longest=1,
    )
    (tmp_path / "sweep.html").write_text(html, encoding="utf-8")
    page.add_init_script("""
        window.labels = [];
        const fillText = CanvasRenderingContext2D.prototype.fillText;
        CanvasRenderingContext2D.prototype.fillText = function (text, x, y) {
          if (text) labels.push([x, y, this.measureText(text).width]);
          fillText.call(this, text, x, y);
        };""")
    page.goto((tmp_path / "sweep.html").as_uri())
    labels = {tuple(label) for label in wait_for(lambda: page.evaluate("labels"), "the chart")}

    assert len(labels) >= 8
    assert not [
        (a, b)
        for a in labels
        for b in labels
        if a < b and b[0] - a[0] < (a[2] + b[2]) / 2 and abs(a[1] - b[1]) < 12
    ]
    assert {code.bounding_box()["height"] < 30 for code in page.locator("code").all()} == {True}
