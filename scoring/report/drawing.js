// DOM helpers and SVG plots. Text is always inserted as a text node, so it is never parsed as
// markup.
function populateNode(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...children.filter((child) => child));
  return node;
}
const createHtml = (tag, attributes, ...children) =>
  populateNode(document.createElement(tag), attributes, children);
const createSvg = (tag, attributes, ...children) =>
  populateNode(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

const formatSeconds = (value) => `${value.toFixed(2)} s`;
const formatPercent = (value, total) => `${(100 * value) / total}%`;

function computeTicks(endS, maxTickCount) {
  const step = [0.1, 0.2, 0.5, 1, 2, 5, 10, 20, 50, 100, 200].find(
    (size) => endS / size <= maxTickCount,
  );
  return Array.from(
    { length: Math.floor(endS / step) + 1 },
    (_, index) => +(index * step).toFixed(1),
  );
}

function renderTimeAxis(endS, maxTickCount, bottom) {
  return computeTicks(endS, maxTickCount).flatMap((timeS) => {
    const x = formatPercent(timeS, endS);
    return [
      createSvg("line", { class: "grid", x1: x, x2: x, y1: 0, y2: bottom }),
      createSvg("text", { x, y: bottom + 13, "text-anchor": "middle" }, `${timeS} s`),
    ];
  });
}

function renderHistogram(title, values) {
  const BIN_COUNT = 30;
  const HEIGHT = 90;
  const sorted = Float64Array.from(values).sort();
  const getQuantile = (fraction) => sorted[Math.round(fraction * (sorted.length - 1))];
  const endS = Math.max(1, 1.1 * getQuantile(1));
  const counts = new Array(BIN_COUNT).fill(0);
  for (const value of sorted) counts[Math.floor((BIN_COUNT * value) / endS)] += 1;
  const maxCount = Math.max(...counts);
  const bars = counts.map((count, bin) => {
    const height = count ? Math.max(2, (HEIGHT * count) / maxCount) : 0;
    const box = {
      x: formatPercent(bin, BIN_COUNT),
      width: formatPercent(0.9, BIN_COUNT),
      y: HEIGHT - height,
      height,
    };
    return createSvg(
      "rect",
      { class: "agent", ...box },
      createSvg("title", {}, `${count} from ${formatSeconds((bin * endS) / BIN_COUNT)}`),
    );
  });
  const summary = `median ${formatSeconds(getQuantile(0.5))}, p95 ${formatSeconds(getQuantile(0.95))}, ${sorted.length} samples`;
  return createHtml(
    "figure",
    {},
    createHtml("figcaption", {}, title, createHtml("small", {}, summary)),
    createSvg(
      "svg",
      { width: "100%", height: HEIGHT + 16, role: "img", "aria-label": summary },
      ...renderTimeAxis(endS, 6, HEIGHT),
      ...bars,
    ),
  );
}

function renderTimeline(sample, audio) {
  const [USER_Y, AGENT_Y, TRACK_HEIGHT, BOTTOM_Y] = [2, 38, 16, 58];
  const endS = sample.session_s;
  const toX = (timeS) => formatPercent(Math.min(timeS, endS), endS);
  const renderSegment = (className, y, start, stop, label) =>
    createSvg(
      "rect",
      {
        class: className,
        x: toX(start),
        width: toX(Math.min(stop, endS) - start),
        y,
        height: TRACK_HEIGHT,
        rx: 2,
      },
      createSvg("title", {}, `${formatSeconds(start)} to ${formatSeconds(stop)} ${label}`),
    );
  const renderVerticalLine = (className, timeS, y1, y2) =>
    createSvg("line", { class: className, x1: toX(timeS), x2: toX(timeS), y1, y2 });
  const renderLatency = (start, length, y, name) =>
    start !== undefined &&
    length !== undefined &&
    createSvg(
      "line",
      { class: "latency", x1: toX(start), x2: toX(start + length), y1: y, y2: y },
      createSvg("title", {}, `${name}: ${formatSeconds(length)}`),
    );

  const userSegments = sample.user_speech.filter((segment) => segment.start_s < endS);
  const request = userSegments.find((segment) => segment.role === "request");
  const event = userSegments.findLast((segment) => segment.role === "event");
  const playhead = renderVerticalLine("playhead", 0, 0, BOTTOM_Y);
  const plot = createSvg(
    "svg",
    {
      width: "100%",
      height: BOTTOM_Y + 16,
      role: "img",
      "aria-label": "The user's and the agent's speech",
    },
    ...renderTimeAxis(endS, innerWidth < 600 ? 6 : 14, BOTTOM_Y),
    ...userSegments.map((segment) =>
      renderSegment(segment.role, USER_Y, segment.start_s, segment.end_s, segment.text),
    ),
    ...sample.agent_speech.map(([start, stop]) => renderSegment("agent", AGENT_Y, start, stop, "")),
    event && renderVerticalLine("event-boundary", event.start_s, 0, BOTTOM_Y),
    event && renderVerticalLine("event-boundary", event.end_s, 0, BOTTOM_Y),
    renderLatency(request?.end_s, sample.first_response_latency_s, 23, "First response"),
    renderLatency(event?.start_s, sample.stop_latency_s, 33, "Stop"),
    renderLatency(event?.end_s, sample.response_latency_s, 28, "Response"),
    ...sample.cuts_s
      .slice(0, 200)
      .map((timeS) => renderVerticalLine("clear", timeS, AGENT_Y - 3, BOTTOM_Y)),
    playhead,
    createSvg("text", { x: -8, y: USER_Y + 12, "text-anchor": "end" }, "User"),
    createSvg("text", { x: -8, y: AGENT_Y + 12, "text-anchor": "end" }, "Agent"),
  );
  audio.addEventListener("timeupdate", () =>
    populateNode(playhead, { x1: toX(audio.currentTime), x2: toX(audio.currentTime) }, []),
  );
  plot.addEventListener("click", (click) => {
    const box = plot.getBoundingClientRect();
    audio.currentTime = Math.max(0, (endS * (click.clientX - box.left)) / box.width);
    audio.play();
  });
  return createHtml("div", { class: "timeline", style: "padding: 6px 10px 0 44px" }, plot);
}
