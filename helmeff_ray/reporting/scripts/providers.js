// The charts of shared services, and of bursts. They show every target that has such figures.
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

// A level at which requests failed is hollow and says so, even if none succeeded.
function burstTraces(target, column, format, withTail) {
  const levels = target.levels.map((level) => ({ ...level, y: level[column], high: withTail ? level.p95_runtime_s : null, open: level.failed_share !== "" }));
  const [answered, failing] = [levels.filter(({ y }) => y !== null), levels.filter(({ open }) => open)];
  const line = series(target, {
    x: answered.map(({ concurrency }) => concurrency), y: answered.map(({ y }) => y), mode: "lines+markers", marker: markers(target.style, answered),
    error_y: withTail ? whiskers(answered, "y", styleOf(target.style).color) : undefined,
    ...hover(answered.map(({ y, failed }) => `${target.name}: ${format(y)}; ${failed} failed`)),
  });
  const words = {
    type: "scatter", mode: "markers+text", marker: { size: 14, opacity: 0 }, hoverinfo: "skip",
    x: failing.map(({ concurrency }) => concurrency), y: failing.map(({ y }) => y ?? 0),
    text: failing.map(({ failed_share, y }) => asText(y === null ? `${target.name}: ${failed_share} failed` : `${failed_share} failed`)),
    textposition: failing.map(({ y }) => (y === null ? "top center" : "bottom center")), textfont: { color: styleOf(target.style).color }, cliponaxis: false,
  };
  return [line, words];
}

function drawBursts() {
  const loaded = data.targets.filter(({ levels }) => levels.length);
  const tickvals = distinct(loaded.flatMap(({ levels }) => levels.map(({ concurrency }) => concurrency)));
  // Room for the words at both ends.
  const most = Math.max(...tickvals);
  const x = { title: "Requests at once", tickvals, range: [1 - 0.15 * most, 1.15 * most], zeroline: false };
  draw("load-latency", loaded.flatMap((target) => burstTraces(target, "median_runtime_s", duration, true)), { x, y: RUNTIME });
  const throughput = loaded.flatMap((target) => burstTraces(target, "output_tokens_per_s", (rate) => `${figure(rate)} tokens/s`, false));
  draw("load-throughput", throughput, { x, y: { title: "Output tokens a second", rangemode: "tozero" } });
}
