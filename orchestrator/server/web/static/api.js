// Calls the JSON API with the browser's session, and displays the results.

/** A failed API request. `status` is the HTTP status, or 0 if no response arrived. */
export class ApiError extends Error {
  constructor(message, status) {
    super(message);
    this.status = status;
  }
}

/**
 * Send `json` or the binary `body` to `url`, and return the parsed JSON response.
 * If `asBytes` is true, return the response as an ArrayBuffer. Throw an ApiError on failure.
 */
export async function callApi(method, url, { json, body, headers = {}, signal, asBytes } = {}) {
  const csrfToken = document.querySelector("meta[name=csrf-token]").content;
  const contentType = json ? "application/json" : "application/octet-stream";
  let response, text;
  try {
    response = await fetch(url, {
      method,
      signal,
      body: json ? JSON.stringify(json) : body,
      headers: { ...headers, "Content-Type": contentType, "X-CSRF-Token": csrfToken },
    });
    if (asBytes && response.ok) return await response.arrayBuffer();
    text = await response.text();
  } catch (error) {
    if (error.name === "AbortError") throw error;
    throw new ApiError("The server cannot be reached.", 0);
  }
  // A reverse proxy in front of the server reports its own errors as HTML.
  const isJson = text && response.headers.get("Content-Type")?.includes("json");
  const result = isJson ? JSON.parse(text) : {};
  if (response.ok) return result;
  const message = result.detail ?? `The server responded with status ${response.status}.`;
  throw new ApiError(message, response.status);
}

/** Display `message` in the <output> element inside `container`. */
export function showMessage(container, message, isError = false) {
  const output = container.querySelector("output");
  output.textContent = message;
  output.classList.toggle("failure", isError);
}

/** Display `panel`, replacing each `{path}` in its data-text attributes by that field of `result`. */
export function showResultPanel(panel, result) {
  const values = { ...result, origin: location.origin };
  const lookUpPath = (_, path) => path.split(".").reduce((value, key) => value[key], values);
  for (const element of panel.querySelectorAll("[data-text]")) {
    element.textContent = element.dataset.text.replace(/\{([\w.]+)\}/g, lookUpPath);
  }
  for (const button of panel.querySelectorAll("[data-copy]")) button.textContent = "Copy";
  panel.hidden = false;
  panel.focus();
}
