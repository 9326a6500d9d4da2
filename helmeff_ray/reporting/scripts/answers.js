// The calculator's verdict and table. The page comes with those of its first request, from answers.py.
const REQUEST_FIELDS = ["prompt", "output", "batch_size", "completions"];

const typedRequest = () => Object.fromEntries(REQUEST_FIELDS.map((id) => [id, Number(byId(id).value)]));
const marked = (answer) => answer.target.name + (answer.extrapolated ? " *" : "");

// A sentence for each field that holds no count which `predict` would take.
function complaints() {
  const wrong = REQUEST_FIELDS.map(byId).filter((input) => !input.validity.valid);
  return wrong.map((input) => `${input.previousElementSibling.textContent} takes a whole number from ${input.min} to ${fixed(Number(input.max))}.`);
}

function ask(request) {
  const outcomes = data.targets.map((target) => orElse(() => answerOf(target, request), (reason) => ({ target, reason })));
  const byReason = grouped(outcomes.filter(({ reason }) => reason), ({ reason }) => reason);
  return {
    answers: ascending(outcomes.filter(({ reason }) => !reason), ({ runtime }) => runtime),
    refusals: [...byReason].map(([reason, silent]) => `${someOf(silent.map(({ target }) => target.name))}: no answer, since ${reason}.`),
  };
}

function answerRows(answers, request) {
  const outputTokens = request.output * sequencesOf(request);
  return answers.map((answer) => ({
    Target: marked(answer),
    Runtime: withMargin(answer),
    "Cost of 1,000": answer.cost === null ? "" : dollars(1000 * answer.cost),
    "× fastest": answers.length > 1 ? `${figure(answer.runtime / answers[0].runtime)}×` : "",
    "Tokens/s": outputTokens ? figure(outputTokens / answer.runtime) : "",
    Energy: answer.energy === null ? "" : `${answer.target.watts ? "" : "est. "}${energy(answer.energy)}`,
    ...answer.target.cells,
  }));
}

function showTable(table, rows) {
  table.textContent = "";
  if (!rows.length) return;
  const headings = Object.keys(rows[0]).filter((heading) => rows.some((row) => row[heading]));
  const head = table.insertRow();
  for (const heading of headings) element("th", heading, head);
  for (const row of rows) {
    const line = table.insertRow();
    for (const heading of headings) element("td", row[heading], line);
  }
}

function showVerdict({ headline, text }, rows, refusals) {
  byId("headline").textContent = headline;
  byId("verdict").textContent = text;
  showTable(byId("answers"), rows);
  byId("refusals").textContent = refusals.join("\n");
  byId("refusals").hidden = !refusals.length;
}

// Returns the answers, fastest first: none while a field is wrong.
function showAnswers() {
  let answers = [];
  if (complaints().length) {
    showVerdict({ headline: "That is not a request", text: complaints().join(" ") }, [], []);
  } else {
    const request = typedRequest();
    const asked = ask(request);
    answers = asked.answers;
    showVerdict(verdictOf(answers, request), answerRows(answers, request), asked.refusals);
  }
  byId("extrapolation").hidden = !answers.some(({ extrapolated }) => extrapolated);
  return answers;
}
