const { summary } = report;
const MAX_STEP_BARS = 500;
const PARTS = [
  ["compute", "Compute", (b) => b.computeUs],
  ["communication", "Communication", (b) => b.communicationUs],
  ["copy", "Copies", (b) => b.copyUs],
  ["input", summary.hostOnly ? "Data loader" : "Idle: data loader", (b) => b.inputWaitUs],
  ["launch", "Idle: kernel launches", (b) => b.launchWaitUs],
  ["host", summary.hostOnly ? "Outside ops" : "Idle: other host work", (b) => b.hostWaitUs],
  ["idle", "Idle: other", (b) => Math.max(b.idleUs - b.inputWaitUs - b.launchWaitUs - b.hostWaitUs, 0)],
];
const visibleParts = (breakdown) => PARTS.filter(([, , time]) => time(breakdown) > breakdown.durationUs / 2000);

function coloured(element, part) {
  element.style.background = `var(--${part})`;
  return element;
}

function fillBar(bar, breakdown) {
  for (const [part, title, time] of visibleParts(breakdown)) {
    const piece = coloured(make("span"), part), share = formatShare(time(breakdown) / breakdown.durationUs);
    piece.style.flex = `${time(breakdown) / breakdown.durationUs} 0 0`;
    piece.onpointermove = (pointer) => showTip(pointer, title, `${formatTime(time(breakdown))}, ${share}`);
    piece.onpointerleave = showTip;
    bar.append(piece);
  }
  return bar;
}

function drawHeader() {
  const [, title, reason] = summary.verdict.match(/^(.*?): (.*)$/s);
  const cause = summary.bottleneck.replace("BOTTLENECK_", "").toLowerCase();
  find("#source").append([report.title, ...summary.devices].join("  ·  "));
  find("#verdict").append(coloured(make("span", "swatch"), cause === "unspecified" ? "idle" : cause), title);
  find("#reason").append(reason[0].toUpperCase() + reason.slice(1));

  const steps = summary.stepTimesUs.toSorted((a, b) => a - b), { breakdown, ranks } = summary;
  const median = (steps[(steps.length - 1) >> 1] + steps[steps.length >> 1]) / 2;
  const talking = breakdown.communicationUs + breakdown.overlapUs;
  const peak = Math.max(...ranks.map((rank) => rank.peakMemoryBytes));
  const figures = [
    steps.length && [`Median of ${formatCount(steps.length)} ${steps.length > 1 ? "steps" : "step"}`, formatTime(median)],
    breakdown.durationUs && [summary.hostOnly ? "Busy" : "Device busy", formatShare(1 - breakdown.idleUs / breakdown.durationUs)],
    Number(summary.kernelCount) && ["Kernels", formatCount(summary.kernelCount)],
    Number(summary.kernelCount) && ["Kernel time", formatTime(summary.kernelTimeUs)],
    talking && ["Communication hidden", formatShare(breakdown.overlapUs / talking)],
    peak && ["Peak memory", formatBytes(peak)],
    ranks.length > 1 && ["Ranks", formatCount(ranks.length)],
  ];
  for (const [name, value] of figures.filter(Boolean)) {
    find("#figures").append(make("div", "", make("dt", "", name), make("dd", "", value)));
  }
  find("#warnings").append(...summary.warnings.map((text) => make("li", "", text)));
}

function drawBreakdown() {
  const { breakdown } = summary;
  find("#breakdown").hidden = !breakdown.durationUs;
  const mean = summary.ranks.length > 1 ? ", mean of the ranks" : "";
  find("#breakdown small").append(`${formatTime(breakdown.durationUs)} on the ${summary.hostOnly ? "host" : "device"}${mean}`);
  fillBar(find(".whole"), breakdown);
  for (const [part, title, time] of visibleParts(breakdown)) {
    const share = make("b", "", formatShare(time(breakdown) / breakdown.durationUs));
    const amount = make("small", "", formatTime(time(breakdown)));
    find(".legend").append(make("li", "", coloured(make("span", "swatch"), part), title, amount, share));
  }
  find("#findings").append(...summary.findings.map((text) => make("li", "", text)));
}

function drawSteps() {
  const steps = summary.steps.slice(0, MAX_STEP_BARS);
  const longest = Math.max(...steps.map((step) => step.breakdown.durationUs));
  const notes = [
    summary.ranks.length > 1 && "each on its slowest rank",
    steps.length < summary.stepTimesUs.length && `the first ${MAX_STEP_BARS}`,
  ];
  find("#steps").hidden = !steps.length;
  find("#steps small").append(notes.filter(Boolean).join(", "));
  for (const { number, breakdown } of steps) {
    const bar = fillBar(make("div", "bar"), breakdown), time = formatTime(breakdown.durationUs);
    bar.style.width = formatShare(breakdown.durationUs / longest);
    find(".rows").append(make("div", "step", make("span", "", `#${number}`), bar, make("span", "", time)));
  }
}

function ranking(title, rows, omitted, name, time, total, ...more) {
  const columns = [
    [name, (row) => row.name],
    ...more,
    ["Calls", (row) => row.count, formatCount],
    ["Mean", (row) => row.timeUs / (Number(row.count) || 1), formatTime],
    [time, (row) => row.timeUs, formatTime],
    ["Share", (row) => row.timeUs / (total || 1), formatShare],
  ];
  return { title, rows, omitted, columns, sortBy: columns.length - 2 };
}

function tables() {
  const { topKernels, topLaunchers, topOps, kernelTimeUs, ranks } = summary;
  const launcher = ({ launchedBy: [main, ...rest], omittedLaunchers }) =>
    (main?.name ?? "") + (rest.length ? ` and ${rest.length + omittedLaunchers} more` : "");
  const part = (title, field) => [title, (rank) => rank.breakdown[field], formatTime];
  const rankColumns = [
    ["Rank", (rank) => rank.name + (rank.straggler ? " (straggler)" : "")],
    part("Compute", "computeUs"), part("Communication", "communicationUs"), part("Copies", "copyUs"), part("Idle", "idleUs"),
    ["Others waited", (rank) => rank.lagUs, formatTime],
  ];
  return [
    ranking("Kernels", topKernels, summary.omittedKernels, "Kernel", "Time", kernelTimeUs, ["Launched by", launcher]),
    ranking("Kernels by op", topLaunchers, summary.omittedLaunchers, "Op", "Kernel time", kernelTimeUs),
    ranking("Ops", topOps, summary.omittedOps, "Op", "Self time", summary.opTimeUs),
    { title: "Ranks", rows: ranks.length > 1 ? ranks : [], omitted: 0, columns: rankColumns, sortBy: 5 },
  ].filter((table) => table.rows.length);
}

drawHeader();
drawBreakdown();
drawSteps();
drawTimeline(report.timeline);
find("#timeline .note span").append(report.timelineNotes.join(" "));
if (tables().length) drawTables(tables());
else find("#tables").hidden = true;
