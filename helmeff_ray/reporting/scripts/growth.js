// The charts of one request, and of how its runtime grows.
// Straight pieces enough for a curve to look smooth.
const CURVE_STEPS = 40;
// A provider's stalled request would flatten every curve, so the axis ends here.
const MOST_TIMES_THE_FIT = 4;
const KIND_COLOURS = { idealized: SKY, served: GREEN, denoised: ORANGE };

function drawRanking(answers, request) {
  const ranked = answers.length > 1 ? answers.map((answer, row) => ({ ...answer, row })) : [];
  const traces = [...grouped(ranked, ({ target }) => target.kind)].map(([kind, own]) => bars(kind, KIND_COLOURS[kind] ?? GREY, {
    x: own.map(({ runtime }) => runtime), y: own.map(({ row }) => row), error_x: whiskers(own, "runtime"),
    ...hover(own.map((answer) => `${marked(answer)}: ${withMargin(answer)}`)),
  }));
  draw("ranking", traces, { x: RUNTIME, ...rowsOf(answers.map(marked)), barmode: "overlay", subtitle: `${requestText(request)}.` });
}

// A target's measurements, each as a request with its `runtime`.
function pointsOf({ points }) {
  return points.runtime.map((runtime, row) => ({
    runtime, at: points.at?.[row], ...Object.fromEntries(REQUEST_FIELDS.map((field) => [field, points[field][row]])),
  }));
}

// Each with `fit`, the runtime that the target's model gives there.
function fittedPoints(target) {
  target.fitted ??= pointsOf(target).map((point) => ({ ...point, fit: answerOrNull(target, point)?.runtime })).filter(({ fit }) => fit > 0);
  return target.fitted;
}

const nearestSurface = ({ surfaces }, axes) => ascending(surfaces, (one) => Math.abs(sequencesOf(one) - sequencesOf(axes)) + !sameAxes(one, axes))[0];
// Where both lengths always rose together, neither can be held fixed.
const isTied = (target, axes) => nearestSurface(target, axes)?.separable === false;

function evenlyThrough(lengths, knots) {
  const [low, high] = [Math.min(...lengths), Math.max(...lengths)];
  const steps = Array.from({ length: CURVE_STEPS + 1 }, (_, step) => Math.round(low + ((high - low) * step) / CURVE_STEPS));
  return ascending(distinct([...steps, ...knots]));
}

function curveTraces(target, requests, points, axis) {
  const curve = requests.map((request) => ({ request, x: request[axis], ...answerOrNull(target, request) })).filter(({ runtime }) => runtime);
  // One length shows no growth.
  if (requests.length === 1 || curve.length + points.length < 2) return [];
  const isBeyond = curve.length && curve.every(({ extrapolated }) => extrapolated);
  const owner = { name: target.name + (isBeyond ? " (extrapolated)" : ""), style: target.style };
  const line = series(owner, {
    x: curve.map(({ x }) => x), y: curve.map(({ runtime }) => runtime), mode: "lines",
    ...hover(curve.map((at) => `${marked(at)}, fit at ${requestText(at.request)}: ${withMargin(at)}`)),
  });
  const dots = series(owner, {
    x: points.map((point) => point[axis]), y: points.map(({ runtime }) => runtime), mode: "markers",
    ...hover(points.map((point) => `${target.name}, measured at ${requestText(point)}: ${duration(point.runtime)}`)),
  });
  (points.length ? line : dots).meta = null;
  return [band(owner, curve.filter(({ high }) => high)), line, dots];
}

// What a chart of the picked targets says of those that it leaves out.
function leftOut(shown) {
  const notes = shown.length < data.targets.length ? [`${shown.length} of ${data.targets.length} targets are shown.`] : [];
  return [...notes, ...(shown.some(({ points }) => points.thinned) ? ["Points are a sample of those measured."] : [])];
}

function drawCurves(id, targets, tracesOf, title, held) {
  const drawn = targets.map((target) => ({ target, traces: tracesOf(target) })).filter(({ traces }) => traces.length);
  const traces = drawn.flatMap((one) => one.traces);
  const secondsOf = (mode) => traces.filter((trace) => trace.mode === mode).flatMap(({ y }) => y);
  const top = MOST_TIMES_THE_FIT * Math.max(0, ...secondsOf("lines"));
  const above = top ? secondsOf("markers").filter((seconds) => seconds > top) : [];
  const notes = [held, ...leftOut(drawn.map(({ target }) => target))];
  if (above.length) notes.push(`Off the top: ${fixed(above.length)} measured, up to ${duration(Math.max(...above))}.`);
  draw(id, traces, { x: { title, rangemode: "tozero" }, y: above.length ? { ...RUNTIME, range: [0, top] } : RUNTIME, subtitle: notes.join(" ") });
}

function drawByOutput(targets, prompt, axes) {
  const tracesOf = (target) => {
    // A provider counts the same prompt a little differently each time.
    const slack = target.kind === "denoised" ? 0.05 * prompt + 2 : 0;
    const points = pointsOf(target).filter((point) => sameAxes(point, axes) && Math.abs(point.prompt - prompt) <= slack);
    const outputs = evenlyThrough([1, ...(target.points.output.length ? target.points.output : data.lengths.output)], []);
    return curveTraces(target, outputs.map((output) => ({ ...axes, prompt, output })), points, "output");
  };
  drawCurves("by-output", targets.filter((target) => !isTied(target, axes)), tracesOf, "Output tokens", `${fixed(prompt)} prompt tokens${axesText(axes)}.`);
}

function promptsOf(target, axes) {
  const knots = target.helm ? helmLengths(target.helm) : nearestSurface(target, axes)?.prompt_tokens ?? [];
  return knots.length ? evenlyThrough(knots, knots) : [];
}

function drawByPrompt(targets, output, axes) {
  const tracesOf = (target) => {
    const points = pointsOf(target).filter((point) => sameAxes(point, axes) && point.output === output);
    return curveTraces(target, promptsOf(target, axes).map((prompt) => ({ ...axes, prompt, output })), points, "prompt");
  };
  const held = `${fixed(output)} output token${output === 1 ? "" : "s"}${axesText(axes)}.`;
  drawCurves("by-prompt", targets.filter((target) => !isTied(target, axes)), tracesOf, "Prompt tokens", held);
}

function outputsText(points) {
  if (points.length && points.every(({ prompt, output }) => prompt === output)) return "As many output tokens as prompt tokens";
  const outputs = ascending(distinct(points.map(({ output }) => output)));
  if (outputs.length === 1) return `${fixed(outputs[0])} output tokens`;
  return `The output differs from point to point, between ${fixed(outputs[0] ?? 0)} and ${fixed(last(outputs) ?? 0)} tokens`;
}

function drawByShape(targets, axes) {
  const tied = targets.filter((target) => isTied(target, axes));
  const tracesOf = (target) => {
    const { lengths, most } = outlineOf(nearestSurface(target, axes));
    const requests = promptsOf(target, axes).map((prompt) => ({ ...axes, prompt, output: interpolate(prompt, lengths, most) }));
    return curveTraces(target, requests, pointsOf(target).filter((point) => sameAxes(point, axes)), "prompt");
  };
  drawCurves("by-shape", tied, tracesOf, "Prompt tokens", `${outputsText(tied.flatMap(pointsOf))}${axesText(axes)}.`);
}

function drawResiduals(targets) {
  const dedicated = targets.filter((target) => target.kind !== "denoised" && fittedPoints(target).length);
  const traces = dedicated.map((target) => {
    const points = fittedPoints(target).map((point) => ({ ...point, off: 100 * (point.runtime / point.fit - 1) }));
    return series(target, {
      x: points.map(({ fit }) => fit), y: points.map(({ off }) => off), mode: "markers", opacity: points.length > 50 ? 0.55 : 1,
      ...hover(points.map((point) => `${target.name}, ${requestText(point)}: ${point.off.toFixed(2)}%`)),
    });
  });
  const x = { title: "Fitted runtime (s)", ...logScale(traces.map((trace) => ascending(trace.x)).flatMap((fits) => [fits[0], last(fits)])) };
  draw("residuals", traces, { x, y: { title: "Measured − fitted (%)" }, subtitle: leftOut(dedicated).join(" ") });
}

// Each line has a `name`, a `style`, and `answers` that each have an `x`.
function drawScaling(id, lines, title, subtitle) {
  const varied = lines.filter(({ answers }) => distinct(answers.map(({ x }) => x)).length > 1);
  const traces = varied.map((line) => {
    const points = ascending(line.answers, ({ x }) => x).map((answer) => ({ ...answer, open: answer.extrapolated }));
    return series(line, {
      x: points.map(({ x }) => x), y: points.map(({ runtime }) => runtime), mode: "lines+markers", marker: markers(line.style, points),
      error_y: whiskers(points, "runtime", styleOf(line.style).color), ...hover(points.map((at) => `${marked(at)} at ${at.x}: ${withMargin(at)}`)),
    });
  });
  draw(id, traces, { x: { title, rangemode: "tozero", tickformat: ",d" }, y: RUNTIME, subtitle: subtitle(varied) });
}

function drawByAxis(id, axis, title, targets, request) {
  const lines = targets.map((target) => {
    const requests = target.surfaces.map((surface) => ({ surface, asked: { ...request, [axis]: surface[axis] } }));
    const measured = requests.filter(({ surface, asked }) => sameAxes(surface, asked));
    const answers = measured.map(({ asked }) => ({ x: asked[axis], ...answerOrNull(target, asked) }));
    return { ...target, answers: answers.filter(({ runtime }) => runtime) };
  });
  drawScaling(id, lines, title, (shown) => [`${requestText({ ...request, [axis]: 1 })}.`, ...leftOut(shown)].join(" "));
}

// Layouts of one model that differ in nothing else. Each line is named after them, and has the style of the first.
function drawByGpus(answers, picked, request) {
  const sameBut = ({ target }) => JSON.stringify(["run", "model", "variant", "backend", "dtype", "device"].map((key) => target[key]));
  const families = [...grouped(answers.filter(({ target }) => target.gpus), sameBut).values()];
  const lines = families.filter((family) => family.some(({ target }) => picked.includes(target))).map((family) => ({
    name: someOf(ascending(family, ({ target }) => target.gpus).map(({ target }) => target.name)),
    style: Math.min(...family.map(({ target }) => target.style)),
    answers: family.map((answer) => ({ ...answer, x: answer.target.gpus })),
  }));
  drawScaling("by-gpus", lines, "GPUs", () => `${requestText(request)}.${picked.length < data.targets.length ? " Only the picked targets' models are shown." : ""}`);
}
