// Shared by all pages: submits forms, loads slow fragments, and polls live regions.

const { home } = document.documentElement.dataset;
const queryAll = (selector, root = document) => [...root.querySelectorAll(selector)];
const timeFormat = new Intl.DateTimeFormat([], { month: "short", day: "numeric", hour: "2-digit", minute: "2-digit" });

function localizeTimes(page) {
  for (const time of queryAll("time", page)) time.textContent = timeFormat.format(new Date(time.dateTime));
  return page;
}

async function fetchDocument(url) {
  const text = await (await fetch(url)).text();
  return localizeTimes(new DOMParser().parseFromString(text, "text/html"));
}

// Changes only the nodes that differ, which preserves the selection, typed input and open steps.
function patchNode(node, updated) {
  if (node.nodeType !== Node.ELEMENT_NODE) {
    if (node.data !== updated.data) node.data = updated.data;
    return;
  }
  for (const name of node.getAttributeNames()) if (name !== "open" && !updated.hasAttribute(name)) node.removeAttribute(name);
  for (const { name, value } of updated.attributes) if (node.getAttribute(name) !== value) node.setAttribute(name, value);
  const remaining = [...node.childNodes];
  for (const child of [...updated.childNodes]) {
    const index = child.id ? remaining.findIndex(({ id }) => id === child.id) : 0;
    const match = remaining[index];
    if (match?.nodeName === child.nodeName && match.id === child.id) {
      for (const skipped of remaining.splice(0, index + 1).slice(0, -1)) skipped.remove();
      patchNode(match, child);
    } else {
      node.insertBefore(child, remaining[0] ?? null);
    }
  }
  for (const child of remaining) child.remove();
}

async function loadFragment(placeholder) {
  const updated = placeholder.cloneNode();
  updated.append((await fetchDocument(placeholder.dataset.load)).getElementById("fragment"));
  updated.firstChild.removeAttribute("id");
  patchNode(placeholder, updated);
  placeholder.dispatchEvent(new Event("loaded", { bubbles: true }));
}

// Changing a region between the press and the release of a button would swallow the click.
let isPressed = false;
addEventListener("pointerdown", (event) => (isPressed = event.target.closest("summary, a, button") !== null));
for (const type of ["pointerup", "pointercancel"]) addEventListener(type, () => (isPressed = false));

// A region is patched only when the server renders it differently, which preserves an error beside its form.
const renderedHtml = new Map(queryAll("[data-live]", localizeTimes(document)).map((region) => [region.id, region.outerHTML]));

async function refresh() {
  const page = await fetchDocument(location.href);
  if (isPressed) return true;
  for (const region of queryAll("[data-live]")) {
    const updated = page.getElementById(region.id);
    if (!updated || updated.outerHTML === renderedHtml.get(region.id)) continue;
    renderedHtml.set(region.id, updated.outerHTML);
    patchNode(region, updated);
  }
  await Promise.all(queryAll("[data-load][data-reload]").map(loadFragment));
  return page.getElementById("nav") !== null;
}

async function poll() {
  let elapsedMs = 0;
  for (let pollElement; (pollElement = document.querySelector("[data-poll-ms]")); ) {
    // A slow page is polled less often, since the process that renders it may be running agents too.
    await new Promise((resolve) => setTimeout(resolve, Math.min(Math.max(pollElement.dataset.pollMs, 4 * elapsedMs), 10_000)));
    const started = performance.now();
    if (!document.hidden) document.getElementById("offline").hidden = await refresh().catch(() => false);
    elapsedMs = performance.now() - started;
  }
}

function showError(form, message) {
  const notice = Object.assign(document.createElement("p"), { className: "notice bad", role: "alert" });
  notice.textContent = message;
  (form.querySelector("[data-messages]") ?? form).append(notice);
}

async function submitForm(form, button) {
  const request = {
    method: "POST",
    body: new URLSearchParams(new FormData(form, button)),
    headers: { "X-Inspector-Key": localStorage.getItem(`key ${home}`) ?? "" },
  };
  const response = await fetch(form.getAttribute("action"), request);
  if (response.status === 409) for (const element of queryAll("[data-on-conflict]", form)) element.hidden = false;
  if (!response.ok) return showError(form, await response.text());
  if ("stay" in form.dataset) {
    for (const toggle of queryAll("[aria-pressed]", form)) toggle.ariaPressed = toggle === button;
    await refresh();
  } else if ("dismiss" in form.dataset && queryAll("[data-dismiss]").length > 1) {
    form.remove(); // Loading a page would discard what was typed in the other forms.
    await refresh();
  } else {
    form.dispatchEvent(new Event("sent"));
    location.assign((await response.json()).redirect);
  }
}

addEventListener("submit", async (event) => {
  const form = event.target;
  if (form.getAttribute("method") !== "post") return;
  event.preventDefault();
  if (form.ariaBusy || (form.dataset.confirm && !confirm(form.dataset.confirm))) return;
  form.ariaBusy = "true";
  form.querySelector("[role=alert]")?.remove();
  await submitForm(form, event.submitter).catch(() => showError(form, "The Inspector does not answer. Is it still running?"));
  form.ariaBusy = null;
});

addEventListener("change", ({ target }) => target.matches(".filters select") && target.form.submit());

// A time is typed in the browser's time zone, and is in UTC in the URL.
for (const input of queryAll("[type=datetime-local]")) {
  const time = new Date(input.dataset.utc);
  if (input.dataset.utc) input.value = new Date(time - time.getTimezoneOffset() * 60_000).toISOString().slice(0, 16);
  input.form.addEventListener("formdata", ({ formData }) => input.value && formData.set(input.name, new Date(input.value).toISOString()));
}

// A page with random content names a URL that reproduces it, for Back and for polling.
const permalink = document.querySelector("[data-permalink]")?.dataset.permalink;
if (permalink) history.replaceState(null, "", permalink);

queryAll("[data-load]").forEach(loadFragment);
poll();
