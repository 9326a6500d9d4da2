// Latency against sustained load: measured stages, over simulated curves, with the limit.
const WAIT_TITLES = { first_token: "First token (s)", token: "Per token (s)" };

const hasStatistic = ({ stages, curves }, statistic) =>
  [...stages, ...curves.flatMap(({ points }) => points)].some(({ times }) => Object.keys(WAIT_TITLES).some((wait) => times[`${wait}_${statistic}_s`]));

// Those that have this figure, each with its place on the chart.
function placed(points, column) {
  const figures = ({ load, times }) => ({ x: load, y: times[`${column}_s`], low: times[`${column}_low_s`], high: times[`${column}_high_s`] });
  return points.map((point) => ({ ...point, ...figures(point) })).filter(({ y }) => y);
}

function stageTraces(stages, column) {
  // Users who wait for their answers never queue up, so their times are not those of the same rate of arrivals.
  const nameOf = ({ name, is_open_loop }) => `${name}, measured${is_open_loop ? "" : " with waiting users"}`;
  return [...grouped(placed(stages, column), nameOf)].map(([name, own]) => {
    const [{ style, is_open_loop }] = own;
    const shape = is_open_loop ? style : style + COLOURS.length;
    const points = own.map((stage) => ({ ...stage, open: stage.doubts.length > 0 }));
    return series({ name, style: shape }, {
      x: points.map(({ x }) => x), y: points.map(({ y }) => y), mode: "markers", marker: markers(shape, points),
      error_y: whiskers(points, "y", styleOf(style).color),
      ...hover(points.map(({ stage, y, doubts }) => [name, stage, duration(y), ...doubts].join(", "))),
    });
  });
}

function simulatedTraces({ name, style, points: all }, column) {
  const points = placed(all, column);
  if (!points.length) return [];
  const owner = { name: `${name}, simulated`, style };
  const line = series(owner, {
    x: points.map(({ x }) => x), y: points.map(({ y }) => y), mode: "lines", meta: { name: owner.name, color: styleOf(style).color, letter: "─" },
    ...hover(points.map(({ x, y }) => `${owner.name}, at ${figure(x)} a second: ${duration(y)}`)),
  });
  return [band(owner, points.filter(({ low, high }) => low && high)), line];
}

function limitTrace(limit, mostLoad) {
  const name = `limit, ${duration(limit)}`;
  return {
    type: "scatter", mode: "lines", x: [0, mostLoad], y: [limit, limit], line: { color: INK, width: 1.2, dash: "dash" },
    meta: { name, color: INK, letter: "╌" }, hoverinfo: "skip",
  };
}

function drawLoad(mix, statistic) {
  const { statistics, limited_statistic, limits } = data.load;
  for (const [wait, title] of Object.entries(WAIT_TITLES)) {
    const column = `${wait}_${statistic}`;
    const traces = [...mix.curves.flatMap((curve) => simulatedTraces(curve, column)), ...stageTraces(mix.stages, column)];
    const notes = [`The ${statistics[statistic]}, for requests of ${mix.label}.`];
    const absent = mix.stages.length - placed(mix.stages, column).length;
    if (absent) notes.push(`${absent} of ${mix.stages.length} stages have no such figure: too many requests failed, or it was not kept.`);
    if (limits[wait] && statistic !== limited_statistic) notes.push(`The limit is on the ${statistics[limited_statistic]}, so it is not drawn.`);
    else if (limits[wait] && traces.length) traces.push(limitTrace(limits[wait], Math.max(...traces.flatMap(({ x }) => x))));
    const x = { title: "Requests a second", rangemode: "tozero" };
    draw(`load-${wait}`, traces, { x, y: { title, ...logScale(traces.flatMap(({ y }) => y)) }, subtitle: notes.join(" ") });
  }
}
