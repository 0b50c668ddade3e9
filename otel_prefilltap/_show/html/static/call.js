// One call, as `prefilltap explain` shows it. report.py supplies the words and the places of the bars.

/** The id, or its first `digits`; a link if the report was told where traces can be opened. */
function traceLink(report, traceId, digits) {
  const text = digits && traceId.length > digits ? `${traceId.slice(0, digits)}…` : traceId;
  const look = {className: "trace", title: traceId};
  if (!report.trace_link) return element("span", look, text);
  const href = report.trace_link.join(encodeURIComponent(traceId));
  return element("a", {...look, href, target: "_blank", rel: "noopener noreferrer"}, text);
}

function legend(entries) {
  return entries.map(([phase, time]) =>
    element("span", {}, element("i", {className: phase}), `${phase} ${time ?? ""}`),
  );
}

function openCall(report, call) {
  const [why, usual] = call.sentences;
  const drawn = call.bars.flatMap(([, segments]) => segments.map(([phase]) => phase));
  const phases = new Set([...Object.keys(call.times), ...drawn]);
  const dialog = document.getElementById("call");
  dialog.lastElementChild.replaceChildren(
    element("h3", {}, call.heading),
    element("p", {className: "quiet"}, "Trace ", traceLink(report, call.trace_id)),
    element("p", {className: "box"}, element("b", {}, why), " ", usual),
    waterfall(call),
    element("p", {className: "legend"}, ...legend([...phases].map(phase => [phase, call.times[phase]]))),
    element("p", {className: "quiet"}, call.facts),
    ...callsInTheWay(report, call.in_the_way),
    element("p", {className: "quiet"}, call.remainder),
  );
  dialog.showModal();
}

function waterfall(call) {
  const track = (...parts) => element("span", {className: "track"}, ...parts);
  const ticks = call.ticks.map(([place, label]) => element("span", {style: `left: ${place / 10}%`}, label));
  const rows = call.bars.flatMap(([label, segments]) => {
    const parts = segments.map(([phase, start, end]) =>
      element("i", {
        className: phase,
        title: phase,
        style: `left: ${start / 10}%; width: ${(end - start) / 10}%`,
      }),
    );
    return [element("span", {}, label), track(...parts)];
  });
  return element("div", {className: "waterfall"}, element("span"), track(...ticks), ...rows);
}

function callsInTheWay(report, [title, header, rows]) {
  if (!rows.length) return [];
  const line = (tag, cells) => element("tr", {}, ...cells.map(cell => element(tag, {}, cell)));
  const lines = rows.map(row => line("td", [...row.slice(0, -1), traceLink(report, row.at(-1))]));
  const table = element("table", {}, line("th", header), ...lines);
  return [element("h3", {}, title), element("div", {className: "plain-table"}, table)];
}
