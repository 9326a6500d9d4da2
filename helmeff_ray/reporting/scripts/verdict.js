// Which target wins a request, and how surely: verdict.py, step for step. A browser test holds the two equal.
const WORDS = { runtime: ["takes", "as long", "longer"], cost: ["costs", "as much", "more"] };

function axesText({ batch_size, completions }) {
  return (completions > 1 ? ` with ${fixed(completions)} completions` : "") + (batch_size > 1 ? ` in a batch of ${fixed(batch_size)}` : "");
}

const requestText = (request) => `${fixed(request.prompt)} prompt and ${fixed(request.output)} output tokens${axesText(request)}`;

function logMargin(answer, measure) {
  if (measure === "cost" && answer.target.rates.tiers.length) return 0;
  return answer.high === null ? null : Math.log(answer.high / answer.runtime);
}

function leadOver(best, rival, measure) {
  if (!best[measure]) return { rival, isClear: rival[measure] > 0, isLevel: rival[measure] === 0, text: "" };
  const ratio = rival[measure] / best[measure];
  const [verb, times, more] = WORDS[measure];
  const size = ratio >= 2 ? `${figure(ratio)}× ${times}` : `${percent(ratio - 1)} ${more}`;
  const claim = `${rival.target.name} ${verb} ${size}`;
  const margins = [logMargin(best, measure), logMargin(rival, measure)];
  if (margins.includes(null)) return { rival, isClear: ratio > 1, isLevel: ratio === 1, text: `${claim}; HELM's method gives no interval.` };
  const margin = Math.hypot(...margins);
  const isClear = Math.log(ratio) > margin;
  const isLevel = Math.log(ratio) + margin <= Math.log(data.level_ratio);
  return { rival, isClear, isLevel, text: `${claim}, which is ${isClear ? "more than" : "within"} the 95% margin.` };
}

function lead([best, ...rivals], measure) {
  const leads = rivals.map((rival) => leadOver(best, rival, measure));
  return leads.find(({ isClear }) => !isClear) ?? leads[0];
}

function flagged({ target, extrapolated }) {
  const flags = extrapolated ? ["extrapolated", ...target.flags] : target.flags;
  return flags.length ? `${target.name} (${flags.join(", ")})` : target.name;
}

function ofLoneTarget(answer, request) {
  const sentences = [];
  const first = answerOrNull(answer.target, { ...request, output: 1 });
  if (first) sentences.push(`The first token takes ${withMargin(first)}.`);
  if (first && request.output > 1) sentences.push(`Each further token takes ${duration((answer.runtime - first.runtime) / (request.output - 1))}.`);
  const { variance } = answer.target;
  if (variance) sentences.push(`That is without queueing: the median request took ${percent(Math.max(variance.median_ratio - 1, 0))} longer.`);
  return sentences;
}

function speedHeadline(best, speed) {
  if (speed.isClear) return `${flagged(best)} is fastest`;
  const relation = speed.isLevel ? "are level on speed" : "are too uncertain to rank on speed";
  return `${flagged(best)} and ${flagged(speed.rival)} ${relation}`;
}

function verdictOf(answers, request) {
  const rivals = answers.filter(({ target }) => !target.is_baseline);
  if (!rivals.length) return { headline: `No target has an answer for ${requestText(request)}`, text: "" };
  const [best] = rivals;
  const speed = rivals.length > 1 ? lead(rivals, "runtime") : null;
  let headline, sentences;
  if (speed) {
    headline = speedHeadline(best, speed);
    sentences = [`For ${requestText(request)}, ${best.target.name} takes ${withMargin(best)}.`, speed.text];
  } else {
    headline = `${flagged(best)} takes ${withMargin(best)} for ${requestText(request)}`;
    sentences = ofLoneTarget(best, request);
  }

  const priced = ascending(rivals.filter(({ cost }) => cost !== null), ({ cost }) => cost);
  const [cheapest] = priced;
  const unpriced = rivals.length - priced.length;
  if (cheapest) {
    const others = unpriced ? `; there is no price for ${unpriced} of the ${rivals.length}` : "";
    sentences.push(`${cheapest.target.name} costs ${dollars(1000 * cheapest.cost)} per 1,000 requests${others}.`);
  }
  if (priced.length > 1) {
    const price = lead(priced, "cost");
    sentences.push(price.text);
    if (price.isClear) {
      headline += cheapest === best && speed.isClear ? " and cheapest" : `; ${flagged(cheapest)} is cheapest`;
      if (unpriced) headline += " of those with a price";
    }
  }
  return { headline, text: sentences.filter(Boolean).join(" ") };
}
