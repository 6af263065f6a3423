// Renders a sample of a turn-based suite. Every field that is not listed here is one of the suite's
// grades.
const NON_GRADE_FIELDS = new Set([
  "id",
  "language",
  "scenario",
  "status",
  "success",
  "reason",
  "turns",
  "session_s",
  "recording",
  "judge_reason",
  "judgement",
]);

function createPlayButton(audio, span, name) {
  if (!audio || !span) return null;
  const button = createHtml("button", { type: "button", "aria-label": `Play ${name}` }, "▶");
  button.addEventListener("click", () => {
    audio.currentTime = span[0];
    audio.ontimeupdate = () => audio.currentTime >= span[1] && audio.pause();
    audio.onpause = () => (audio.ontimeupdate = null);
    audio.play();
  });
  return button;
}

function formatGrade(value) {
  if (typeof value === "boolean") return value ? "yes" : "no";
  return typeof value === "number" ? +value.toFixed(2) : value;
}

function renderDialogueBody(sample, audio) {
  const renderUtterance = (name, button, text) =>
    createHtml(
      "p",
      { class: "utterance" },
      button,
      createHtml("span", { class: "muted" }, `${name}: `),
      text,
    );
  const grades = Object.entries(sample)
    .filter(([key, value]) => !NON_GRADE_FIELDS.has(key) && typeof value !== "object")
    .map(([key, value]) => `${key.replaceAll("_", " ")}: ${formatGrade(value)}`);
  return [
    ...sample.turns.flatMap((turn, index) => [
      turn.audio &&
        renderUtterance(
          turn.label ? `user (${turn.label})` : "user",
          createPlayButton(audio, turn.user_s, `the user's turn ${index + 1}`),
          turn.transcript ?? createHtml("code", {}, turn.audio),
        ),
      turn.text && renderUtterance("prompt", null, turn.text),
      renderUtterance(
        "agent",
        createPlayButton(audio, turn.reply_s, `reply ${index + 1}`),
        turn.reply || "–",
      ),
    ]),
    sample.judge_reason && renderUtterance("judge", null, sample.judge_reason),
    createHtml("footer", {}, createHtml("span", { class: "muted" }, grades.join(" · ")), audio),
  ];
}
