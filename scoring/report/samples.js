// The document contains only one page of samples at a time, so that a large run stays responsive.
const PAGE_SIZE = 20;
const MIN_LATENCY_SHIFT_S = 0.25;
const LATENCY_TITLES = {
  first_response_latency_s: "First response",
  stop_latency_s: "Stop",
  response_latency_s: "Response",
};

const getElement = (id) => document.getElementById(id);
const { samples, otherRules } = JSON.parse(getElement("data").textContent);
const compressedBatches = [...document.querySelectorAll("script.compressed")];
const filters = getElement("filters");

const SAMPLE_PREDICATES = {
  all: () => true,
  failed: (sample) => sample.success === false,
  passed: (sample) => sample.success === true,
  fault: (sample) => sample.status !== "ok",
  early: (sample) => sample.early_interrupt,
  missed: (sample) => sample.landed === false,
  changed: (sample) => (sample.success ?? null) !== sample.other_rules.success,
  shifted: (sample) =>
    Object.keys(LATENCY_TITLES).some((key) => {
      const [latencyS, otherLatencyS] = [sample[key] ?? null, sample.other_rules[key]];
      return (
        latencyS !== null &&
        (otherLatencyS === null || Math.abs(latencyS - otherLatencyS) >= MIN_LATENCY_SHIFT_S)
      );
    }),
};

function renderVerdict(success) {
  if (success === true) return createHtml("strong", { class: "success" }, "✓ Success");
  if (success === false) return createHtml("strong", { class: "failure" }, "✗ Failure");
  return createHtml("strong", { class: "muted" }, "Not counted");
}

const formatLatencies = (values) =>
  Object.entries(LATENCY_TITLES)
    .filter(([key]) => typeof values[key] === "number")
    .map(([key, name]) => `${name} ${formatSeconds(values[key])}`);

function renderDuplexBody(sample, audio) {
  const details = [
    ...formatLatencies(sample),
    sample.early_interrupt && "started early",
    sample.ended_early && "ended when the verdict was known",
    sample.cut_off && !sample.ended_early && "audio cut off at the end",
  ];
  const renderLine = (name, text) =>
    text && createHtml("p", {}, createHtml("span", { class: "muted" }, `${name}: `), text);
  const otherVerdict = sample.other_rules;
  return [
    audio && renderTimeline(sample, audio),
    ...sample.user_speech.map((segment) =>
      renderLine(segment.role.replace("_", "-"), segment.text),
    ),
    renderLine("agent", sample.transcript),
    renderLine(
      "judge",
      sample.judge_reason && `${sample.label ?? sample.relevance}. ${sample.judge_reason}`,
    ),
    otherVerdict &&
      createHtml(
        "p",
        {},
        `Under ${otherRules}: `,
        renderVerdict(otherVerdict.success),
        ` ${otherVerdict.reason} ${formatLatencies(otherVerdict).join(" · ")}`,
      ),
    createHtml(
      "footer",
      {},
      createHtml("span", { class: "muted" }, details.filter(Boolean).join(" · ")),
      audio,
    ),
  ];
}

function renderCard(sample) {
  const audio =
    sample.recording &&
    createHtml("audio", { controls: "", preload: "none", src: sample.recording });
  const isGraded = sample.turns && sample.success === undefined;
  return createHtml(
    "article",
    {},
    createHtml(
      "header",
      {},
      !isGraded && renderVerdict(sample.success),
      createHtml("code", {}, sample.id),
      createHtml(
        "span",
        { class: "muted" },
        [sample.scenario, sample.language].filter(Boolean).join(" · "),
      ),
      sample.status !== "ok" && createHtml("code", { class: "failure" }, sample.status),
    ),
    createHtml("p", {}, sample.reason),
    ...(sample.turns ? renderDialogueBody : renderDuplexBody)(sample, audio),
  );
}

const getSearchableTexts = (sample) =>
  sample.turns?.flatMap((turn) => [turn.transcript, turn.text, turn.reply]) ?? [
    sample.transcript,
    ...sample.user_speech.map((segment) => segment.text),
  ];

let filteredSamples = samples;
let renderedSamples = [];
let pageIndex = 0;

function showPage(index) {
  pageIndex = index;
  const startIndex = pageIndex * PAGE_SIZE;
  const pageSamples = filteredSamples.slice(startIndex, startIndex + PAGE_SIZE);
  // Rendering the same cards again would stop a recording that is playing.
  if (
    pageSamples.length !== renderedSamples.length ||
    pageSamples.some((sample, offset) => sample !== renderedSamples[offset])
  ) {
    getElement("list").replaceChildren(...pageSamples.map(renderCard));
    renderedSamples = pageSamples;
  }
  const rangeText = pageSamples.length
    ? `${startIndex + 1} to ${startIndex + pageSamples.length} of ${filteredSamples.length}`
    : "No samples match";
  getElement("page-status").textContent = compressedBatches.length
    ? `${rangeText} so far…`
    : rangeText;
  getElement("previous").disabled = pageIndex === 0;
  getElement("next").disabled = startIndex + PAGE_SIZE >= filteredSamples.length;
}

function applyFilters(index = 0) {
  const { scenario, language, show, search } = Object.fromEntries(new FormData(filters));
  const query = search.trim().toLowerCase();
  const matchesQuery = (sample) =>
    [sample.id, ...getSearchableTexts(sample)].some((text) => text?.toLowerCase().includes(query));
  filteredSamples = samples.filter(
    (sample) =>
      (!scenario || sample.scenario === scenario) &&
      (!language || sample.language === language) &&
      SAMPLE_PREDICATES[show](sample) &&
      (!query || matchesQuery(sample)),
  );
  const plots = Object.entries(LATENCY_TITLES).map(([key, name]) => {
    const values = filteredSamples
      .map((sample) => sample[key])
      .filter((value) => value !== undefined);
    return values.length && renderHistogram(`${name} latency`, values);
  });
  getElement("plots").replaceChildren(...plots.filter(Boolean));
  showPage(index);
}

async function decompressBatch(script) {
  const text = atob(script.textContent);
  script.remove();
  const bytes = new Uint8Array(text.length);
  for (let index = 0; index < text.length; index++) bytes[index] = text.charCodeAt(index);
  return new Response(
    new Blob([bytes]).stream().pipeThrough(new DecompressionStream("deflate")),
  ).json();
}

filters.addEventListener("input", () => applyFilters());
filters.addEventListener("submit", (event) => event.preventDefault());
for (const [id, step] of [
  ["previous", -1],
  ["next", 1],
]) {
  getElement(id).addEventListener("click", () => {
    showPage(pageIndex + step);
    getElement("list").scrollIntoView();
  });
}
getElement("show-changed")?.addEventListener("click", () => {
  filters.elements.show.value = "changed";
  applyFilters();
});
// Only one recording plays at a time. Media events do not bubble, so this listener uses the capture
// phase.
document.addEventListener(
  "play",
  (event) => {
    for (const audio of document.querySelectorAll("audio"))
      if (audio !== event.target) audio.pause();
  },
  true,
);
applyFilters();
if (compressedBatches.length) {
  while (compressedBatches.length) {
    samples.push(...(await decompressBatch(compressedBatches[0])));
    compressedBatches.shift();
  }
  applyFilters(pageIndex);
}
// A suite that only assigns grades has no successes or failures to filter by.
if (!samples.some((sample) => sample.success !== undefined)) {
  for (const option of filters.querySelectorAll("[value=failed], [value=passed]")) option.remove();
}
