// Uploads an image archive in checksummed chunks and submits it. Only a few chunks are in memory.

import { callApi, showMessage } from "./api.js";
import { refreshPage } from "./live_updates.js";

// Three chunks are enough for hashing, sending and the server's disk writes to overlap.
const MAX_CONCURRENT_CHUNKS = 3;
// The delays total about two minutes, which is longer than a server restart or a rate limit window.
const RETRY_DELAYS_S = [0.5, 1, 2, 4, 8, 15, 30, 30, 30];
const TRANSIENT_STATUSES = [0, 400, 408, 429, 500, 502, 503, 504];
const CORRUPT_CHUNK_STATUS = 422;
// A connection can fail without an error. This timeout still allows an upload rate of 40 kB/s.
const CHUNK_TIMEOUT_S = 600;
const RESUME_HINT = "Submit the same file again to resume.";

const form = document.getElementById("upload");
const [submitButton, pauseButton] = form.querySelectorAll("button");
const progressBar = form.querySelector("progress");
const progressText = form.querySelector(".progress-text");
// The AbortController of the upload in progress, or null if there is none.
let uploadController = null;

function formatSize(bytes) {
  return bytes < 1e9 ? `${(bytes / 1e6).toFixed(1)} MB` : `${(bytes / 1e9).toFixed(2)} GB`;
}

async function computeSha256(content) {
  const digest = new Uint8Array(await crypto.subtle.digest("SHA-256", content));
  return Array.from(digest, (byte) => byte.toString(16).padStart(2, "0")).join("");
}

/** Wait for `delayS` seconds, or until `signal` is aborted. */
function sleep(delayS, signal) {
  return new Promise((resolve) => {
    setTimeout(resolve, 1000 * delayS);
    signal.addEventListener("abort", resolve, { once: true });
  });
}

/** Call `sendRequest`, and retry it with backoff while it fails with one of `retryStatuses`. */
async function sendWithRetries(sendRequest, signal, retryStatuses = TRANSIENT_STATUSES) {
  for (const delayS of RETRY_DELAYS_S) {
    try {
      return await sendRequest();
    } catch (error) {
      if (signal.aborted || !retryStatuses.includes(error.status)) throw error;
      showMessage(form, `${error.message} Trying again…`);
      await sleep(delayS, signal);
      signal.throwIfAborted();
      showMessage(form, "Uploading…");
    }
  }
  return sendRequest();
}

/** Send the chunks of `file` that the server lacks, and store all their hashes in `upload.chunks`. */
async function sendChunks(file, upload, signal) {
  // The concurrent senders share this iterator, so each chunk is processed once.
  const chunkNumbers = upload.chunks.keys();
  let completedBytes = 0;
  let skippedBytes = 0;
  async function sendRemainingChunks() {
    for (const chunkNumber of chunkNumbers) {
      const offset = chunkNumber * upload.chunk_bytes;
      const body = file.slice(offset, offset + upload.chunk_bytes);
      const digest = await computeSha256(await body.arrayBuffer());
      // The hashes are compared because a rebuilt image can have the same file name and size.
      if (digest === upload.chunks[chunkNumber]) {
        skippedBytes += body.size;
      } else {
        const putChunk = () =>
          callApi("PUT", `/api/uploads/${upload.id}/chunks/${chunkNumber}`, {
            body,
            headers: { "X-SHA256": digest },
            signal: AbortSignal.any([signal, AbortSignal.timeout(1000 * CHUNK_TIMEOUT_S)]),
          });
        await sendWithRetries(putChunk, signal, [...TRANSIENT_STATUSES, CORRUPT_CHUNK_STATUS]);
      }
      upload.chunks[chunkNumber] = digest;
      signal.throwIfAborted();
      completedBytes += body.size;
      progressBar.value = completedBytes / file.size;
      const skippedText = skippedBytes ? `, of which the server already had ${formatSize(skippedBytes)}` : "";
      progressText.textContent = `${formatSize(completedBytes)} of ${formatSize(file.size)}${skippedText}`;
    }
  }
  await Promise.all(Array.from({ length: MAX_CONCURRENT_CHUNKS }, sendRemainingChunks));
}

/** Upload `file`, submit it under `name`, and return the new submission. */
async function uploadAndSubmit(file, name, signal) {
  // These requests are idempotent, so they can be retried.
  const postJson = (path, json) =>
    sendWithRetries(() => callApi("POST", `${form.dataset.roundUrl}/${path}`, { json, signal }), signal);
  showMessage(form, "Uploading…");
  const beginUpload = () => postJson("uploads", { filename: file.name, size: file.size });
  const upload = await beginUpload();
  progressBar.hidden = false;
  await sendChunks(file, upload, signal);
  // The server identifies an upload by its team, file name and size, so a teammate's concurrent
  // upload can overwrite chunks of this one.
  const storedUpload = await beginUpload();
  if (storedUpload.id !== upload.id || storedUpload.chunks.join() !== upload.chunks.join()) {
    throw new Error(
      `Another member of your team is also uploading ${file.name}. Rename your file, or wait for that upload to finish.`,
    );
  }
  pauseButton.hidden = true;
  showMessage(form, "Checking the archive…");
  return postJson("submissions", { upload_id: upload.id, name });
}

function formatUploadError(error) {
  if (error.name === "AbortError") return `Paused. ${RESUME_HINT}`;
  if (error instanceof DOMException) return "The file cannot be read. Choose it again to resume.";
  const isTransient = TRANSIENT_STATUSES.includes(error.status);
  return isTransient ? `${error.message} ${RESUME_HINT}` : error.message;
}

form.addEventListener("submit", async () => {
  if (uploadController) return;
  const [file] = form.elements.archive.files;
  if (!file.size) {
    return showMessage(form, `${file.name} is empty. Create the archive with docker save.`, true);
  }
  uploadController = new AbortController();
  form.ariaBusy = "true";
  pauseButton.hidden = false;
  progressBar.value = 0;
  progressText.textContent = "";
  try {
    const name = form.elements.name.value.trim() || null;
    const submission = await uploadAndSubmit(file, name, uploadController.signal);
    form.reset();
    showMessage(form, `Submission ${submission.id} was received.`);
  } catch (error) {
    showMessage(form, formatUploadError(error), error.name !== "AbortError");
  } finally {
    uploadController.abort();
    uploadController = form.ariaBusy = null;
    if (document.activeElement === pauseButton) submitButton.focus();
    pauseButton.hidden = true;
  }
  await refreshPage();
});

pauseButton.addEventListener("click", () => uploadController?.abort());
addEventListener("beforeunload", (event) => uploadController && event.preventDefault());

if (!crypto.subtle) {
  submitButton.disabled = true;
  const remediation = "Open this site over HTTPS, or use arena submit.";
  showMessage(form, `Browsers cannot compute upload checksums over plain HTTP. ${remediation}`, true);
}
