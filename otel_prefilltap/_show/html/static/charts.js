// Charts, drawn by uPlot. None takes the wheel or a swipe up or down, so the page always scrolls.

// Paul Tol's muted palette, which colour-blind readers can tell apart.
const SERIES_COLOURS = [
  "#332288",
  "#44aa99",
  "#cc6677",
  "#999933",
  "#88ccee",
  "#aa4499",
  "#117733",
  "#882255",
];
const INK = "#1c1e21";
const AXIS = {font: "12px system-ui", labelFont: "12px system-ui", grid: {stroke: "#eceef1", width: 1}};
const LABEL_PIXELS = {x: 56, y: 24}; // what one label of an axis needs

/** A chart that fills the width of `parent`, replacing any that was there. */
function plot(parent, options, data) {
  parent.chart?.destroy();
  parent.chart = new uPlot({width: parent.clientWidth, ...options}, data, parent);
  return parent.chart;
}

addEventListener("resize", () => {
  for (const {chart, clientWidth} of document.querySelectorAll(".chart")) {
    chart?.setSize({width: clientWidth, height: chart.height});
  }
});

/** A tick's label is its round value, without the zeros that a figure would have. */
function tickDuration(seconds) {
  return seconds > 0 && seconds < 1 ? `${+(seconds * 1000).toPrecision(6)}ms` : `${+seconds.toPrecision(6)}s`;
}

/** A logarithmic scale and its axis, with the `ticks` (or 1, 2, 5, 10...) whose labels do not overlap. */
function logAxis(scale, label, spell, ticks) {
  const roundValues = (min, max) => {
    const values = [];
    const digits = max / min > 2000 ? [1] : [1, 2, 5];
    for (let power = Math.floor(Math.log10(min)); 10 ** power <= max; power++) {
      values.push(...digits.map(digit => digit * 10 ** power));
    }
    return values.filter(value => min <= value && value <= max);
  };
  const splits = (chart, _, min, max) => {
    const pixels = scale === "x" ? chart.width - 80 : chart.height - 60;
    const minRatio = (max / min) ** (LABEL_PIXELS[scale] / pixels);
    let last = 0;
    return (ticks ?? roundValues(min, max)).filter(value => value >= last * minRatio && (last = value));
  };
  // Wide enough to hold a round value, however close the points are.
  const margin = ticks ? 1.1 : 1.6;
  return {
    scale: {time: false, distr: 3, range: (_, min, max) => [min / margin, max * margin]},
    axis: {...AXIS, label, splits, filter: (_, values) => values, values: (_, values) => values.map(spell)},
  };
}

function sloSeries(seconds) {
  return {
    label: `SLO ${tickDuration(seconds)}`,
    stroke: INK,
    dash: [6, 4],
    points: {show: false},
    value: () => "",
  };
}

/**
 * Draw a chart from the sweep's plots.py. Each of its `lines` has a name, `points`, and `dotted` ones in the same colour.
 * The x axis is logarithmic, and is labelled at the points. So is the y axis if `in_seconds`; it may mark an `slo`.
 */
function drawLines(parent) {
  const chart = JSON.parse(parent.dataset.lines);
  const steps = [...new Set(chart.lines.flatMap(line => line.points.map(([x]) => x)))].sort((a, b) => a - b);
  const column = points => steps.map(step => points.find(([x]) => x === step)?.[1] || null);
  const spell = chart.in_seconds ? duration : value => fixed(value, value < 100 ? 1 : 0);
  const value = (_, y) => (y == null ? "" : spell(y));

  const series = [{label: chart.x_title, value: (_, x) => (x == null ? "" : fixed(x))}];
  const data = [steps];
  chart.lines.forEach((line, position) => {
    const look = {stroke: SERIES_COLOURS[position % SERIES_COLOURS.length], spanGaps: true, value};
    series.push({...look, label: line.name, width: 2, points: {show: true, size: 7, fill: look.stroke}});
    series.push({...look, dash: [2, 4], width: 2, points: {show: true, size: 4}, class: "unlisted"});
    data.push(column(line.points), column(line.dotted));
  });
  if (chart.slo) {
    series.push(sloSeries(chart.slo));
    data.push(steps.map(() => chart.slo));
  }
  const x = logAxis("x", chart.x_title, step => fixed(step), steps);
  const y = chart.in_seconds
    ? logAxis("y", chart.y_title, tickDuration)
    : {scale: {range: (_, min, max) => [0, max * 1.1]}, axis: {...AXIS, label: chart.y_title}};
  const options = {
    height: 340,
    series,
    scales: {x: x.scale, y: y.scale},
    axes: [x.axis, {...y.axis, size: 60}],
  };
  plot(parent, {...options, cursor: {drag: {x: false}}}, data);
}
