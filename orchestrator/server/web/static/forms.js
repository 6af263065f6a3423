// Sends each form that has data-api="METHOD /path" to the API as JSON.
//
// A form can also have these attributes:
//   data-base-json        The JSON object into which the fields are merged.
//   data-confirm          A question that the user must confirm before the request is sent.
//   data-redirect         The URL to open after the request succeeds.
//   data-result-panel     The id of a panel that displays the response.
//   data-success-message  The message to display after the request succeeds.
//
// A field's name is a dotted path in the JSON object. Its value also replaces `{name}` in data-api
// and data-redirect. A field can have these attributes:
//   data-lines            The value is a list with one item on each line.
//   data-pairs            The value is an object with one NAME=VALUE pair on each line.
//   data-number-list      The checked checkboxes with this name form a list of numbers.
//   data-request-body     The selected file is the body of the request.
//   data-read-into        The id of a field that receives the text of the selected file.
//
// If all fields of a <fieldset data-optional="path"> are empty, the object at that path is omitted.

import { callApi, showMessage, showResultPanel } from "./api.js";
import { refreshPage } from "./live_updates.js";

/** Set the dotted `path` in `json` to `value`, or delete it if `value` is undefined. */
function setByPath(json, path, value) {
  const keys = path.split(".");
  const lastKey = keys.pop();
  const parent = keys.reduce((object, key) => (object[key] ??= {}), json);
  if (value === undefined) delete parent[lastKey];
  else parent[lastKey] = value;
}

/** Parse the NAME=VALUE lines of `text` into an object. */
function parsePairs(text) {
  const lines = text.split("\n").filter((line) => line.trim());
  return Object.fromEntries(
    lines.map((line) => {
      const [, name, value] = line.match(/^([^=]+)=(.*)$/) ?? [];
      if (!name) throw new Error(`The line “${line}” is not of the form NAME=VALUE.`);
      // The suite converts each string to the option's type, so only a list, an object, a quoted
      // string or null is parsed as JSON.
      return [name.trim(), /^\s*([[{"]|null\s*$)/.test(value) ? JSON.parse(value) : value.trim()];
    }),
  );
}

/** Return the JSON value of `field`. An empty field gives undefined, so the server's default applies. */
function getFieldValue(field) {
  if ("numberList" in field.dataset) return new FormData(field.form).getAll(field.name).map(Number);
  if (field.type === "checkbox") return field.checked;
  if (field.value.trim() === "") return undefined;
  if (field.type === "number") return field.valueAsNumber;
  if ("lines" in field.dataset) return field.value.split("\n").filter((line) => line.trim());
  if ("pairs" in field.dataset) return parsePairs(field.value);
  return field.value;
}

function buildRequestJson(form) {
  const json = JSON.parse(form.dataset.baseJson ?? "{}");
  for (const field of form.querySelectorAll("[name]")) {
    // Text cannot represent every value exactly, so unedited pairs keep their data-base-json values.
    if ("pairs" in field.dataset && field.value === field.defaultValue) continue;
    const isUrlParameter = form.dataset.api.includes(`{${field.name}}`);
    if (!isUrlParameter) setByPath(json, field.name, getFieldValue(field));
  }
  for (const fieldset of form.querySelectorAll("fieldset[data-optional]")) {
    if ([...fieldset.elements].every((field) => getFieldValue(field) === undefined)) {
      setByPath(json, fieldset.dataset.optional, undefined);
    }
  }
  return json;
}

/** Replace each `{name}` in `template` by the URL-encoded value of that field of `form`. */
function expandUrlTemplate(template, form) {
  const encodeField = (_, name) => encodeURIComponent(form.elements.namedItem(name).value);
  return template.replace(/\{([\w.]+)\}/g, encodeField);
}

async function submitForm(form) {
  const { api, redirect, resultPanel, successMessage } = form.dataset;
  const [method, url] = expandUrlTemplate(api, form).split(" ");
  const body = form.querySelector("[data-request-body]")?.files[0];
  const result = await callApi(method, url, body ? { body } : { json: buildRequestJson(form) });
  if (redirect) return location.assign(expandUrlTemplate(redirect, form));
  if (resultPanel) showResultPanel(document.getElementById(resultPanel), result);
  const { baseJson } = form.dataset;
  const { revisions } = result;
  // With the old revisions, the server would reject the next save as a conflict with this one.
  if (revisions) form.dataset.baseJson = JSON.stringify({ ...JSON.parse(baseJson), revisions });
  if (!baseJson) form.reset();
  showMessage(form, successMessage ?? "");
  await refreshPage();
}

document.addEventListener("submit", async ({ target: form }) => {
  if (!form.dataset.api || form.ariaBusy) return;
  if (form.dataset.confirm && !confirm(form.dataset.confirm)) return;
  // The button is not disabled, because a disabled button loses the keyboard focus.
  form.ariaBusy = "true";
  showMessage(form, "");
  try {
    await submitForm(form);
  } catch (error) {
    showMessage(form, error.message, true);
  } finally {
    form.ariaBusy = null;
  }
});

// Scripts send all POST forms. The browser submits only search forms, which use GET.
document.addEventListener("submit", (event) => event.target.method === "post" && event.preventDefault());

// The browser cannot focus an invalid field to display its error inside a collapsed <details>.
document.addEventListener(
  "invalid",
  ({ target }) => target.closest("details")?.setAttribute("open", ""),
  true,
);

document.addEventListener("click", async ({ target: button }) => {
  if (!button.matches("[data-copy]")) return;
  const textElement = button.previousElementSibling;
  getSelection().selectAllChildren(textElement);
  try {
    await navigator.clipboard.writeText(textElement.textContent);
    button.textContent = "Copied";
  } catch {
    // The Clipboard API is not available over plain HTTP.
    button.textContent = "Selected";
  }
});

document.addEventListener("change", async ({ target: fileInput }) => {
  if (fileInput.dataset.readInto && fileInput.files.length) {
    document.getElementById(fileInput.dataset.readInto).value = await fileInput.files[0].text();
  }
});
