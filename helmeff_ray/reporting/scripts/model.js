// The cost model of models/cost, models/fits/surface.py and models/prices. A browser test holds the two equal.
class NoAnswer extends Error {}

const midGap = (weight) => Math.max(4 * weight * (1 - weight), 0);
const doublings = (value, limit) => Math.log2(Math.max(value / limit, 1));

function interpolate(x, xs, ys) {
  const right = xs.findIndex((knot) => knot > x);
  if (right === 0) return ys[0];
  if (right < 0) return last(ys);
  return ys[right - 1] + ((x - xs[right - 1]) / (xs[right] - xs[right - 1])) * (ys[right] - ys[right - 1]);
}

function bracket(knots, prompt) {
  const end = knots.length - 1;
  const below = (value) => Math.max(0, knots.filter((knot) => knot <= value).length - 1);
  let left = Math.min(below(prompt), Math.max(end - 1, 0));
  const right = Math.min(left + 1, end);
  if (prompt > knots[end]) left = below(knots[end] / 2);
  const width = knots[right] - knots[left];
  return { left, right, weight: width > 0 ? Math.max(prompt - knots[left], 0) / width : 0 };
}

const between = ({ left, right, weight }, atKnots) => atKnots[left] + weight * (atKnots[right] - atKnots[left]);
const weightedSum = (terms, factors) => sum(terms.map((term, index) => term * factors[index]));

function contextTerm(prompt, output, start) {
  const triangle = (context) => (Math.max(context, 0) * (Math.max(context, 0) + 1)) / 2;
  return triangle(prompt + output - 1 - start) - triangle(prompt - start);
}

function coefficientVariance(surface, gap, terms) {
  const count = surface.prompt_tokens.length;
  const weights = [[gap.left, 1 - gap.weight], [gap.right, gap.weight], ...terms.map((term, index) => [count + index, term])];
  return Math.max(0, sum(weights.flatMap(([i, a]) => weights.map(([j, b]) => a * b * surface.covariance[i][j]))));
}

function stepMargin(runtime, rise, weight, step) {
  const above = Math.min(step, Math.max(rise * (1 - weight), -rise * weight));
  const below = Math.min(step, Math.max(rise * weight, -rise * (1 - weight)));
  return Math.max(above, (below * runtime) / (runtime - below));
}

function gapVariance(surface, { left, right, weight }, runtime) {
  if (weight <= 0 || weight >= 1) return 0;
  const bend = surface.gap_error_s[left] ** 2 * midGap(weight);
  const rise = surface.first_token_s[right] - surface.first_token_s[left];
  const margin = stepMargin(runtime, rise, weight, surface.hidden_step_s[left] ?? 0);
  return bend + (margin / data.uncertainty.deviations_in_bound) ** 2;
}

function unseenVariance(surface, prompt, output, gap, terms) {
  const changes = surface.unseen_slopes.map(({ start, slope, absorbed }) => {
    const inModel = between(gap, absorbed) + weightedSum(terms, absorbed.slice(surface.prompt_tokens.length));
    return slope * contextTerm(prompt, output, start) - inModel;
  });
  return Math.max(0, ...changes.map((change) => change ** 2));
}

function outlineOf(surface) {
  const [lengths, fewest, most] = [0, 1, 2].map((column) => surface.outline.map((row) => row[column]));
  return { lengths, fewest, most };
}

function excludes({ lengths, fewest, most }, prompt, output) {
  const rounding = 1e-6;
  if (prompt < lengths[0] || prompt > last(lengths)) return true;
  return output < interpolate(prompt, lengths, fewest) - rounding || output > interpolate(prompt, lengths, most) + rounding;
}

function prefillUncertainty(knots, prompt, prefill) {
  const growth = knots.length > 1 ? prefill : (prefill * prompt) / last(knots);
  const above = data.uncertainty.prefill * growth * doublings(prompt, last(knots));
  const below = (prefill * Math.max(1 - prompt / knots[0], 0)) / data.uncertainty.deviations_in_bound;
  return above ** 2 + below ** 2;
}

function decodeUncertainty({ lengths, most }, prompt, output, decode) {
  const longestContext = Math.max(...lengths.map((length, index) => length + most[index]));
  const byContext = data.uncertainty.decode * decode * doublings(prompt + output, longestContext);
  const byOutput = data.uncertainty.output * decode * doublings(output, Math.max(...most));
  return byContext ** 2 + byOutput ** 2;
}

function onSurface(surface, prompt, output) {
  if (surface.token_s === null && output > 1) throw new NoAnswer("only one-token outputs were measured; add to grid.output_tokens");
  const { prompt_tokens: knots, first_token_s: first } = surface;
  const gap = bracket(knots, prompt);
  let prefill = between(gap, first);
  if (prompt > last(knots)) prefill = Math.max(prefill, last(first));
  const terms = [output - 1, ...surface.context_starts.map((start) => contextTerm(prompt, output, start))];
  const decode = weightedSum(terms, [surface.token_s ?? 0, ...surface.context_slopes]);
  const runtime = prefill + decode;

  let variance = coefficientVariance(surface, gap, terms) + (surface.misfit * runtime) ** 2;
  variance += gapVariance(surface, gap, runtime) + unseenVariance(surface, prompt, output, gap, terms);
  const outline = outlineOf(surface);
  const extrapolated = excludes(outline, prompt, output);
  if (extrapolated && !surface.separable) {
    throw new NoAnswer("its cells cannot tell prefill from decode, so it answers only for shapes in line with those measured");
  }
  if (extrapolated) variance += prefillUncertainty(knots, prompt, prefill) + decodeUncertainty(outline, prompt, output, decode);
  const bin = (length) => Math.round(Math.log(Math.max(length, 1)) / data.uncertainty.cell_width);
  const cell = surface.headroom_s.find(([key]) => key === bin(prompt) * data.uncertainty.bins_per_length + bin(output));
  const headroom = cell && !extrapolated ? cell[1] : Infinity;
  return { runtime, margin: surface.coverage_factor * Math.sqrt(variance), extrapolated, headroom };
}

function orElse(attempt, otherwise) {
  try {
    return attempt();
  } catch (error) {
    if (error instanceof NoAnswer) return otherwise(error.message);
    throw error;
  }
}

// The largest of those that are known, or NaN.
const largestKnown = (values) => (values.every(Number.isNaN) ? NaN : Math.max(...values.filter((value) => !Number.isNaN(value))));

// What one more sequence adds at a size that is one past another, beyond what each adds on the way to the next size.
function stepTo(sizes, twin, runtimeAt) {
  const after = sizes[sizes.indexOf(twin) + 1];
  const perSequence = (runtimeAt(after) - runtimeAt(twin)) / (after - twin);
  return Math.abs(runtimeAt(twin) - runtimeAt(twin - 1) - perSequence);
}

function offLine(sizes, size, runtimeAt) {
  const before = last(sizes.filter((other) => other < size - 1));
  const after = sizes.find((other) => other > size + 1);
  if (before === undefined || after === undefined) return NaN;
  const weight = (size - before) / (after - before);
  return Math.abs(runtimeAt(size) - (1 - weight) * runtimeAt(before) - weight * runtimeAt(after));
}

function uncertaintyBetween(sizes, left, right, { runtime, rise, weight }, runtimeAt) {
  const guess = data.uncertainty.batch * Math.abs(rise) * midGap(weight);
  const twins = sizes.slice(0, -1).filter((size, index) => size === sizes[index - 1] + 1 && size % 2 === 1);
  const nearest = [...twins.filter((twin) => twin <= left).slice(-1), ...twins.filter((twin) => twin >= right).slice(0, 1)];
  if (!nearest.length) return guess;
  const step = largestKnown(nearest.map((twin) => stepTo(sizes, twin, runtimeAt) * Math.max(1, right / 2 / (twin - 1))));
  const bend = largestKnown([offLine(sizes, left, runtimeAt), offLine(sizes, right, runtimeAt)]) * midGap(weight);
  return Math.hypot(bend < guess ? bend : guess, stepMargin(runtime, rise, weight, step || 0));
}

// Between or beyond the surfaces of a line, which `sizeOf` places on it.
function along(surfaces, sizeOf, position, prompt, output) {
  const line = new Map(surfaces.map((surface) => [sizeOf(surface), surface]));
  const sizes = ascending(line.keys());
  const answerAt = (size) => onSurface(line.get(size), prompt, output);
  const index = Math.min(Math.max(sizes.filter((size) => size < position).length, 1), sizes.length - 1);
  const [left, right] = [sizes[index - 1], sizes[index]];
  const [smaller, larger] = [answerAt(left), answerAt(right)];
  const weight = (position - left) / (right - left);
  const rise = larger.runtime - smaller.runtime;
  const onLine = smaller.runtime + weight * rise;
  const margin = Math.hypot((1 - weight) * smaller.margin, weight * larger.margin);
  if (position < left || position > right) {
    const [nearestSize, nearest] = position > right ? [right, larger.runtime] : [left, smaller.runtime];
    const proportional = (nearest * position) / nearestSize;
    const runtime = Math.max(onLine, Math.min(nearest, proportional));
    const uncertainty = Math.max(Math.abs(proportional - runtime), Math.abs(nearest - runtime));
    return { runtime, margin: Math.hypot(margin, uncertainty), extrapolated: true };
  }
  const runtimeAt = (size) => orElse(() => answerAt(size).runtime, () => NaN);
  const uncertainty = uncertaintyBetween(sizes, left, right, { runtime: onLine, rise, weight }, runtimeAt);
  return { runtime: onLine, margin: Math.hypot(margin, uncertainty), extrapolated: smaller.extrapolated || larger.extrapolated };
}

const sameAxes = (one, other) => one.batch_size === other.batch_size && one.completions === other.completions;
const sequencesOf = ({ batch_size, completions }) => batch_size * completions;

function onSurfaces({ surfaces, problem }, request) {
  if (!surfaces.length) throw new NoAnswer(problem ?? "it has no cost model");
  const lengths = [request.prompt, Math.max(request.output, 1)];
  const measured = surfaces.find((surface) => sameAxes(surface, request));
  if (measured) return onSurface(measured, ...lengths);
  for (const [axis, held] of [["batch_size", "completions"], ["completions", "batch_size"]]) {
    const line = surfaces.filter((surface) => surface[held] === request[held]);
    if (line.length > 1) return along(line, (surface) => surface[axis], request[axis], ...lengths);
  }
  if (distinct(surfaces.map(sequencesOf)).length > 1) {
    const { runtime, margin } = along(surfaces, sequencesOf, sequencesOf(request), ...lengths);
    return { runtime, margin: margin + data.uncertainty.completion * runtime, extrapolated: true };
  }
  const [{ batch_size, completions }] = surfaces;
  const only = `batch size ${batch_size} with ${completions} completion${completions > 1 ? "s" : ""}`;
  throw new NoAnswer(`it was measured only at ${only}; add to grid.batch_size or grid.completions`);
}

const helmLengths = (helm) => ascending(Object.keys(helm.runtime_for_prompt_tokens).map(Number));

function asHelm(helm, { prompt, output, batch_size, completions }) {
  if (batch_size > 1) throw new NoAnswer("HELM's method knows no batch size");
  const lengths = helmLengths(helm);
  const length = lengths.find((known) => known >= prompt) ?? last(lengths);
  const prefill = (helm.runtime_for_prompt_tokens[length] * prompt) / length + (helm.overhead ?? 0);
  const runtime = prefill + helm.runtime_per_output_token * Math.max(output * completions - 1, 0);
  if (runtime <= 0) throw new NoAnswer("HELM's method gives it a runtime of zero or less");
  return { runtime, margin: null, extrapolated: prompt < lengths[0] || prompt > last(lengths) };
}

// A request has `prompt`, `output`, `batch_size` and `completions`. Throws NoAnswer, with the reason.
function answerOf(target, request) {
  const { runtime, margin, extrapolated, headroom = Infinity } = target.helm ? asHelm(target.helm, request) : onSurfaces(target, request);
  const high = margin === null ? null : runtime + Math.min(margin, headroom);
  const { rates } = target;
  const share = (rate) => (rate === null ? null : rate * (runtime / request.batch_size));
  const tier = rates.tiers.findLast(({ above }) => request.prompt > above);
  const cost = tier ? request.prompt * tier.input + request.output * request.completions * tier.output : share(rates.usd_per_s);
  return { target, runtime, low: high && runtime ** 2 / (runtime + margin), high, extrapolated, cost, energy: share(rates.watts) };
}

const answerOrNull = (target, request) => orElse(() => answerOf(target, request), () => null);
