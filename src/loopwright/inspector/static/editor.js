// Keeps the tools' cards in sync with the list of operations, adds and removes rows, and preserves the trial's input.

const editor = document.getElementById("editor");
const trial = document.getElementById("trial");
const tools = document.getElementById("tools");
let isChanged = false;
let rowCount = 0;

const listCheckboxes = () => [...editor.querySelectorAll(".operation input")];
const findCards = (source) => [...tools.children].filter((card) => card.dataset.source === source);

function markChanged() {
  isChanged = true;
  document.getElementById("saved").textContent = "Unsaved changes";
  trial.querySelector("button").disabled = true;
  trial.querySelector("button + span").hidden = false;
}

function replacePrefix(root, oldPrefix, newPrefix) {
  for (const element of root.querySelectorAll("[name], template")) {
    const attributes = ["name", "data-prefix", ...(element.name?.endsWith(":rows") ? ["value"] : [])];
    for (const attribute of attributes.filter((name) => element.getAttribute(name)?.startsWith(oldPrefix))) {
      element.setAttribute(attribute, newPrefix + element.getAttribute(attribute).slice(oldPrefix.length));
    }
    if (element.content) replacePrefix(element.content, oldPrefix, newPrefix);
  }
}

function addRow(template) {
  const [row, { prefix }] = [template.content.firstElementChild.cloneNode(true), template.dataset];
  if (prefix) replacePrefix(row, prefix, `${prefix}${++rowCount}`);
  template.before(row);
  row.querySelector("input:not([type=hidden]), select, textarea").focus();
}

// A removed card is only hidden, so that checking its box again restores its restrictions.
function setCardEnabled(card, isEnabled) {
  card.hidden = card.querySelector("fieldset").disabled = !isEnabled;
  card.querySelector("[name=remove]").disabled = isEnabled || "new" in card.dataset;
}

function enableCards(source) {
  if (!findCards(source).length) {
    const card = document.getElementById("new-tool").content.firstElementChild.cloneNode(true);
    replacePrefix(card, card.dataset.key, source);
    card.dataset.key = card.dataset.source = source;
    card.querySelector("code").textContent = card.querySelector("[name=add]").value = source;
    tools.append(card);
  }
  for (const card of findCards(source)) setCardEnabled(card, true);
}

function removeCards(cards) {
  const saved = cards.find((card) => !card.hidden && !("new" in card.dataset));
  if (saved && !confirm(`Remove ${saved.dataset.source}, with its restrictions and settings?`)) return false;
  for (const card of cards) setCardEnabled(card, false);
  return true;
}

// Returns the `exclude` input of each remaining glob that covers the operation, and its lines without the operation.
function listExclusions(checkbox) {
  const id = checkbox.value.slice(checkbox.value.indexOf(".") + 1);
  const isOperation = (line) => [id, checkbox.value].some((name) => name.toLowerCase() === line.trim().toLowerCase());
  return JSON.parse(checkbox.dataset.globs).flatMap((key) => {
    const input = tools.querySelector(`.tool:not([hidden]) [name="${key}|exclude"]`);
    const lines = input?.value.split("\n").filter(Boolean);
    return input ? [{ id, input, isExcluded: lines.some(isOperation), others: lines.filter((line) => !isOperation(line)) }] : [];
  });
}

function toggleOperation(checkbox) {
  const [cards, exclusions] = [findCards(checkbox.value), listExclusions(checkbox)];
  if (!checkbox.checked && !removeCards(cards)) return;
  if (checkbox.checked && (cards.length || !exclusions.length)) enableCards(checkbox.value);
  for (const { id, input, others } of exclusions) input.value = (checkbox.checked ? others : [...others, id]).join("\n");
  markChanged();
}

function updateCatalog() {
  const named = new Set([...tools.children].filter((card) => !card.hidden).map((card) => card.dataset.source));
  const checkboxes = listCheckboxes();
  for (const checkbox of checkboxes) {
    checkbox.checked = named.has(checkbox.value) || listExclusions(checkbox).some(({ isExcluded }) => !isExcluded);
  }
  for (const select of editor.querySelectorAll("[data-tool-picker]")) {
    const offered = new Set([...select.options].map((option) => option.value));
    select.append(...checkboxes.filter(({ value }) => !offered.has(value)).map(({ value }) => new Option(value, value)));
  }
}

// Rows that contain the whole phrase take precedence over those that only contain its words.
function filterOperations() {
  const phrase = document.getElementById("search").value.trim().toLowerCase();
  const rows = listCheckboxes().map(({ value, parentElement }) => [parentElement, `${value} ${parentElement.textContent}`.toLowerCase()]);
  const terms = rows.some(([, text]) => text.includes(phrase)) ? [phrase] : phrase.split(/\s+/);
  for (const [row, text] of rows) row.hidden = !terms.every((term) => text.includes(term));
}

editor.addEventListener("input", ({ target }) => {
  if (target.id === "search") return filterOperations();
  if (target.closest(".operation")) toggleOperation(target);
  else markChanged();
  if (target.closest(".operation") || target.name.endsWith("|exclude")) updateCatalog();
});

editor.addEventListener("click", ({ target }) => {
  if ("dropTool" in target.dataset) {
    if (!removeCards([target.closest(".tool")])) return;
  } else if ("nameTool" in target.dataset) enableCards(target.parentElement.firstElementChild.value);
  else if ("dropRow" in target.dataset) target.closest(".restriction, .item").remove();
  else if ("addRow" in target.dataset) addRow(target.parentElement.previousElementSibling);
  else return;
  markChanged();
  updateCatalog();
});

editor.addEventListener("loaded", () => {
  updateCatalog();
  filterOperations();
});

editor.addEventListener("focusin", ({ target }) => {
  if (!target.name?.endsWith("|parameter")) return;
  const { source, key } = target.closest(".tool").dataset;
  const checkboxes = listCheckboxes().filter(({ value, dataset }) => value === source || JSON.parse(dataset.globs).includes(+key));
  const names = new Set(checkboxes.flatMap(({ dataset }) => JSON.parse(dataset.parameters)));
  document.getElementById("parameters").replaceChildren(...[...names].map((name) => new Option(name)));
  target.setAttribute("list", "parameters");
});

editor.addEventListener("keydown", (event) => {
  if (event.key === "Enter" && event.target.id === "search") event.preventDefault();
});

editor.addEventListener("sent", () => (isChanged = false));
addEventListener("beforeunload", (event) => isChanged && event.preventDefault());

// Saving reloads the page, and a trial leaves it.
const trialKey = `trial ${trial.getAttribute("action")}`;
const storedTrial = JSON.parse(sessionStorage.getItem(trialKey) ?? "null");
for (const input of storedTrial ? trial.querySelectorAll("[name]") : []) {
  if (input.type === "checkbox") input.checked = input.name in storedTrial;
  else input.value = storedTrial[input.name] ?? "";
}
trial.addEventListener("input", () => sessionStorage.setItem(trialKey, JSON.stringify(Object.fromEntries(new FormData(trial)))));

updateCatalog();
