// The charts of shared services. They show every target that has such figures.
function ratioAxis(ratios) {
  const MOST_ON_A_LINEAR_AXIS = 10;
  const most = ratios.reduce((largest, ratio) => Math.max(largest, ratio), 1);
  return { title: "Observed ÷ denoised runtime", ticksuffix: "×", ...(most > MOST_ON_A_LINEAR_AXIS ? logScale([1, most]) : {}) };
}

function drawThreeRuntimes(answers, request) {
  const shared = answers.filter(({ target }) => target.kind === "denoised");
  const runtimes = [
    ["observed, 95th percentile", RED, ({ target, runtime }) => target.variance && runtime * target.variance.p95_ratio],
    ["observed, median", ORANGE, ({ target, runtime }) => target.variance && runtime * target.variance.median_ratio],
    ["denoised", BLUE, ({ runtime }) => runtime],
    ["idealized", GREEN, ({ target }) => answers.find((other) => target.twins.includes(other.target.name))?.runtime],
  ];
  const traces = runtimes.map(([name, colour, secondsOf]) => {
    const x = shared.map((answer) => secondsOf(answer) ?? null);
    return bars(name, colour, { x, y: x.map((_, row) => row), ...hover(x.map((seconds) => (seconds ? `${name}: ${duration(seconds)}` : ""))) });
  });
  const known = traces.filter(({ x }) => x.some(Boolean));
  draw("three-runtimes", known, { x: RUNTIME, ...rowsOf(shared.map(marked), 14 * known.length), subtitle: `${requestText(request)}.` });
}

function drawSpread() {
  const shared = data.targets.filter(({ variance }) => variance);
  const boxes = shared.map((target, row) => ({
    type: "box", orientation: "h", y0: row, x: fittedPoints(target).map(({ runtime, fit }) => runtime / fit),
    marker: { color: styleOf(target.style).color, size: 3 }, xhoverformat: ".2f", hoverinfo: "x",
  }));
  draw("spread", boxes, { x: ratioAxis(boxes.flatMap(({ x }) => x)), ...rowsOf(shared.map(({ name }) => name), 40) });
}

function drawOverTime() {
  const traces = data.targets.filter((target) => target.points.at && fittedPoints(target).length).map((target) => {
    const points = fittedPoints(target);
    return series(target, {
      x: points.map(({ at }) => new Date(at).toISOString()), y: points.map(({ runtime, fit }) => runtime / fit), mode: "markers",
      ...hover(points.map((point) => `${target.name}, ${requestText(point)}: ${duration(point.runtime)}`)),
    });
  });
  draw("over-time", traces, { x: { title: "Time", type: "date" }, y: ratioAxis(traces.flatMap(({ y }) => y)) });
}
