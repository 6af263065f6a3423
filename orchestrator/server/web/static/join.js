// Accepts the invitation whose secret is in the URL fragment, and logs the browser in.

import { callApi, showMessage, showResultPanel } from "./api.js";
import { refreshPage } from "./live_updates.js";

const form = document.getElementById("join");

form.addEventListener("submit", async () => {
  const secret = location.hash.slice(1);
  if (!secret) {
    return showMessage(form, "This link is incomplete. Open the full link that you received.", true);
  }
  if (form.ariaBusy) return;
  form.ariaBusy = "true";
  try {
    const newToken = await callApi("POST", "/api/invitations/accept", { json: { secret } });
    history.replaceState(null, "", location.pathname);
    // The token is displayed first, because the invitation is consumed even if the login fails.
    showResultPanel(document.getElementById("new-token"), newToken);
    await callApi("POST", "/api/session", { json: { secret: newToken.token } });
    form.hidden = true;
    await refreshPage();
    document.getElementById("after-login").hidden = false;
  } catch (error) {
    showMessage(form, error.message, true);
  } finally {
    form.ariaBusy = null;
  }
});
