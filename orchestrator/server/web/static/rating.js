// Runs the rating page. Clips play through Web Audio, so raters have no seek bar to skip audio with.

import { callApi, showMessage } from "./api.js";

const POLL_INTERVAL_MS = 60_000;
const getById = (id) => document.getElementById(id);
const [form, playButton, saveButton, messageArea] = ["rating", "play", "save", "message"].map(getById);
const getScales = () => [...form.querySelectorAll("fieldset")];

// The response of /api/listening/next with its playback state, or null between items.
let assignment;
let audioContext;
// The audio source that is playing now, if any.
let activeSource;
// Identifies the latest playback request, so that an earlier one does not start after its download.
let latestPlayRequest;

/** Clone the <template> with `id`, and set the text of the element that each selector matches. */
function cloneTemplate(id, textsBySelector) {
  const clone = getById(id).content.firstElementChild.cloneNode(true);
  for (const [selector, text] of Object.entries(textsBySelector)) {
    clone.querySelector(selector).textContent = text;
  }
  return clone;
}

function createTurnElement({ transcript, emotion, has_audio }, index) {
  const turn = cloneTemplate("turn-template", {
    ".transcript": transcript,
    ".badge": emotion,
    button: assignment.sheet.words.play_turn,
  });
  const button = turn.querySelector("button");
  button.hidden = !has_audio;
  button.onclick = () => runAndReportErrors(() => playAudio("GET", `turns/${index + 1}`));
  return turn;
}

function createScaleElement({ name, title, question, levels }) {
  const scale = cloneTemplate("scale-template", { legend: title, p: question });
  for (const [index, text] of levels.entries()) {
    const level = cloneTemplate("level-template", { kbd: index + 1, span: text });
    Object.assign(level.querySelector("input"), { name, value: index + 1 });
    scale.append(level);
  }
  return scale;
}

/** Return the selected rating of each dimension by the dimension's name. */
function getRatings() {
  return Object.fromEntries([...new FormData(form)].map(([name, value]) => [name, Number(value)]));
}

function updateControls() {
  if (!assignment) return;
  const { hasHeardReply, sheet: { words: labels } } = assignment;
  const idleLabel = hasHeardReply ? labels.again : labels.play;
  playButton.textContent = activeSource?.isReply ? labels.playing : idleLabel;
  playButton.classList.toggle("primary", !hasHeardReply);
  getById("instruction").textContent = hasHeardReply ? labels.mark : labels.listen_first;
  for (const scale of getScales()) scale.disabled = !hasHeardReply;
  saveButton.disabled = Object.keys(getRatings()).length < getScales().length;
}

async function showNextItem() {
  stopPlayback();
  assignment = null;
  form.inert = true;
  const nextAssignment = await callApi("POST", "/api/listening/next");
  form.hidden = !nextAssignment.item_id;
  getById("no-items").hidden = !form.hidden;
  getById("rated-count").textContent = nextAssignment.done;
  if (!nextAssignment.item_id) return;
  assignment = { ...nextAssignment, audioBuffers: new Map() };
  const { language, dialogue, scales, words: labels } = assignment.sheet;
  form.lang = language;
  for (const element of form.querySelectorAll("[data-label-key]")) {
    element.textContent = labels[element.dataset.labelKey];
  }
  const { done: ratedCount, most_left: maxRemainingCount } = assignment;
  getById("progress").textContent = labels.progress
    .replace("{done}", ratedCount)
    .replace("{left}", maxRemainingCount);
  Object.assign(form.querySelector("progress"), {
    max: ratedCount + maxRemainingCount,
    value: ratedCount,
  });
  getById("dialogue").replaceChildren(...dialogue.map(createTurnElement));
  getById("scales").replaceChildren(...scales.map(createScaleElement));
  form.inert = false;
  updateControls();
  playButton.focus();
}

function stopPlayback() {
  const source = activeSource;
  activeSource = latestPlayRequest = null;
  source?.stop();
}

/** Play the audio at `path`, which is relative to the URL of the current item. */
async function playAudio(method, path) {
  stopPlayback();
  const playRequest = (latestPlayRequest = {});
  const { item_id, audioBuffers } = assignment;
  audioContext ??= new AudioContext();
  await audioContext.resume();
  if (!audioBuffers.has(path)) {
    const bytes = await callApi(method, `/api/listening/items/${item_id}/${path}`, { asBytes: true });
    audioBuffers.set(path, await audioContext.decodeAudioData(bytes));
  }
  if (latestPlayRequest !== playRequest) return;
  const source = new AudioBufferSourceNode(audioContext, { buffer: audioBuffers.get(path) });
  activeSource = source;
  source.isReply = path === "play";
  source.onended = () => {
    // A source that was stopped early also fires this event, and must not count as heard.
    if (activeSource !== source) return;
    const isFirstReplyPlayback = source.isReply && !assignment.hasHeardReply;
    activeSource = null;
    assignment.hasHeardReply ||= source.isReply;
    updateControls();
    if (isFirstReplyPlayback) focusScale(0);
  };
  source.connect(audioContext.destination);
  source.start();
  updateControls();
}

/** Focus the scale at `index`, or the save button if `index` is beyond the last scale. */
function focusScale(index) {
  const scale = getScales()[index];
  (scale?.querySelector(":checked") ?? scale?.querySelector("input") ?? saveButton).focus();
}

async function saveRatings() {
  const { item_id, sheet } = assignment;
  await callApi("PUT", `/api/listening/items/${item_id}`, { json: { marks: getRatings() } });
  await showNextItem();
  showMessage(messageArea, sheet.words.saved);
}

async function runAndReportErrors(action) {
  showMessage(messageArea, "");
  try {
    await action();
  } catch (error) {
    // Status 404 means that the clip was reassigned during a long break, or removed from the test.
    if (error.status === 404 && assignment) await runAndReportErrors(showNextItem);
    showMessage(messageArea, error.message, true);
    updateControls();
  }
}

playButton.onclick = () => runAndReportErrors(() => playAudio("POST", "play"));
form.onchange = updateControls;
form.onsubmit = async () => {
  if (form.ariaBusy || saveButton.disabled) return;
  form.ariaBusy = "true";
  await runAndReportErrors(saveRatings);
  form.ariaBusy = null;
};

document.addEventListener("keydown", (event) => {
  const { key, target } = event;
  if (!assignment || event.ctrlKey || event.metaKey || event.altKey) return;
  // Enter and Space keep their default behaviour on links, turn buttons and the save button.
  if (target.matches("a, li button, #save") && ["Enter", " "].includes(key)) return;
  const scales = getScales();
  const focusedIndex = scales.findIndex((scale) => scale.contains(target));
  const unratedIndex = scales.findIndex((scale) => !scale.querySelector(":checked"));
  const currentIndex = [focusedIndex, unratedIndex, scales.length].find((index) => index >= 0);
  let action;
  if (key === " ") action = () => playButton.click();
  else if (key.toLowerCase() === "u") action = () => form.querySelector("li:last-child button").click();
  else if (key === "Enter" && !saveButton.disabled) action = () => form.requestSubmit();
  else if (key === "Backspace") action = () => focusScale(Math.max(0, currentIndex - 1));
  else if (/^[1-5]$/.test(key) && assignment.hasHeardReply) {
    action = () => {
      scales[currentIndex]?.querySelector(`[value="${key}"]`).click();
      focusScale(currentIndex + 1);
    };
  }
  if (!action) return;
  event.preventDefault();
  // Key repeat is ignored, so that a key that is held down does not rate the next scale too.
  if (!event.repeat) action();
});

setInterval(() => assignment || runAndReportErrors(showNextItem), POLL_INTERVAL_MS);
runAndReportErrors(showNextItem);
