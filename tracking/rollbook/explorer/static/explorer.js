"use strict";
// The server draws every page. This adds the keys, marking, highlights, and updates without a reload.
const POLL_MS = 2000;
const main = () => document.querySelector("main");
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");

function highlight() {
  const wanted = new URLSearchParams(location.search).get("text");
  if (!wanted) return;
  for (const area of all(".searchable")) {
    const walker = document.createTreeWalker(area, NodeFilter.SHOW_TEXT);
    const nodes = [];
    while (walker.nextNode()) nodes.push(walker.currentNode);
    for (const node of nodes.filter((each) => each.data.includes(wanted))) {
      if (node.parentNode.closest("summary, math")) continue;
      const [first, ...rest] = node.data.split(wanted);
      const mark = () => Object.assign(document.createElement("mark"), { textContent: wanted });
      node.replaceWith(first, ...rest.flatMap((text) => [mark(), text]));
    }
  }
  for (const mark of all("article mark")) mark.closest("details")?.setAttribute("open", "");
}

async function loadParts() {
  for (const part of all("[data-load]")) {
    const response = await fetch(part.dataset.load);
    const page = parse(await response.text());
    part.replaceChildren(...(page.querySelector("main") || page.body).childNodes);
    part.dataset.loaded = "";
  }
}

// Draws the page again, and keeps what the user has opened, ticked, typed or focused.
async function refresh() {
  const response = await fetch(location.href);
  const [old, fresh] = [main(), parse(await response.text()).querySelector("main")];
  if (!fresh || !response.ok) return;
  for (const part of all("[data-loaded][id]", old)) {
    fresh.querySelector(`#${part.id}`)?.replaceChildren(...part.cloneNode(true).childNodes);
  }
  const freshDetails = all("details", fresh);
  all("details", old).forEach((each, at) => freshDetails[at]?.toggleAttribute("open", each.open));
  const identity = (field) => (field.type === "checkbox" ? field.name + field.value : field.name);
  const fields = "input:not([type=hidden]), select, textarea";
  const typed = new Map(all(fields, old).map((field) => [identity(field), field]));
  const focusable = "a, button, summary, input, select, textarea";
  const focused = document.activeElement;
  const place = all(focusable, old).indexOf(focused);
  for (const field of all(fields, fresh)) field.replaceWith(typed.get(identity(field)) || field);
  old.replaceWith(fresh);
  (focused.isConnected ? focused : all(focusable, fresh)[place])?.focus({ preventScroll: true });
  highlight();
  await loadParts();
}

async function keepCurrent() {
  const began = Date.now();
  try {
    if (document.querySelector("[data-searching]")) {
      await refresh();
      return setTimeout(keepCurrent, 0);
    }
    if ("state" in main().dataset && !document.hidden && getSelection().isCollapsed) {
      const response = await fetch("/rollbook/state");
      if (response.ok && (await response.text()) !== main().dataset.state) await refresh();
    }
  } catch {
    // The server is away for a moment.
  }
  setTimeout(keepCurrent, Math.max(POLL_MS, 3 * (Date.now() - began)));
}

async function post(address) {
  const response = await fetch(address, { method: "POST" });
  if (response.ok) return refresh();
  const page = parse(await response.text());
  alert((page.querySelector("[role=alert]") || page.body).textContent);
}

document.addEventListener("click", async (event) => {
  const button = event.target.closest("button");
  if (button?.dataset.post) await post(button.dataset.post);
  if (button?.dataset.copy) {
    const source = document.getElementById(button.dataset.copy);
    source.closest("details").open = true;
    await navigator.clipboard?.writeText(source.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "See below";
  }
});

document.addEventListener("submit", (event) => {
  const form = event.target;
  const filled = [...new FormData(form)].filter(([name, value]) => value || name === "value");
  const query = new URLSearchParams(filled);
  event.preventDefault();
  if (form.dataset.post) post(`${form.dataset.post}?${query}`);
  else location.assign(`${form.getAttribute("action") || location.pathname}?${query}`);
});

document.addEventListener("keydown", (event) => {
  const field = event.target.closest("input:not([type=checkbox]), select, textarea");
  if (field && event.key === "Enter" && (event.ctrlKey || event.metaKey)) field.form.requestSubmit();
  if (field && event.key === "Escape") field.blur();
  if (field || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = all("[data-key]").find((each) => each.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input, textarea")) target.focus();
  else target.click();
});

// After Back, a form says what the page shows, and not what was typed to leave it.
const asked = () => all("form:not(#ticked)");
for (const form of asked()) form.autocomplete = "off";
addEventListener("pagehide", () => asked().forEach((form) => form.reset()));

highlight();
document.querySelector("article mark")?.scrollIntoView({ block: "center" });
loadParts().finally(keepCurrent);
