"use strict";
// The server draws every page. This adds keys, values on charts, marking, and updates that keep the
// reader's place. In a saved file it also stands in for the server: it opens pages, sorts and filters.
const POLL_MS = 2000;
const isSaved = document.body.classList.contains("saved");
const main = () => document.querySelector("main");
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const parse = (html) => new DOMParser().parseFromString(html, "text/html");
const on = (kind, listener) => document.addEventListener(kind, listener, true);
// A frame, such as MLflow's, may have no storage.
const kept = (() => {
  try { return isSaved ? {} : sessionStorage; } catch { return {}; }
})();

// A fold stays as the reader left it, also in the next episode, unless that would hide a match.
function restoreFolds(page) {
  for (const fold of all("[data-fold]", page)) {
    const state = kept[`fold ${fold.dataset.fold}`];
    if (state && !fold.querySelector("mark")) fold.open = state === "open";
  }
}

function say(message) {
  Object.assign(document.getElementById("alert"), { textContent: message, hidden: !message });
}

// Draws the page again, and keeps what the reader has opened, typed, focused and scrolled to.
async function refresh(address = main().querySelector("[data-source]")?.dataset.source) {
  const response = await fetch(address || location.href);
  const page = parse(await response.text());
  if (!response.ok) throw new Error(page.querySelector("[data-error]")?.textContent || response.statusText);
  const [old, fresh] = [main(), page.querySelector("main")];
  const identity = (field) => (field.type === "checkbox" ? field.name + field.value : field.name);
  const fields = "input:not([type=hidden]), select, textarea";
  const typed = new Map(all(fields, old).map((field) => [identity(field), field]));
  const focused = document.activeElement;
  const focusable = "a, button, summary, input, select, textarea";
  const focusedAt = all(focusable, old).indexOf(focused);
  const anchor = scrollY && all("[id]", old).find((each) => each.getBoundingClientRect().top >= 0);
  const [anchorTop, height] = [anchor && anchor.getBoundingClientRect().top, scrollY];
  const offsets = all(".scroll, aside", old).map((each) => [each.scrollLeft, each.scrollTop]);
  const opened = all("form details[open]", old).length;
  for (const field of all(fields, fresh)) field.replaceWith(typed.get(identity(field)) || field);
  if (opened) fresh.querySelector("form details")?.setAttribute("open", "");
  restoreFolds(fresh);
  old.replaceWith(fresh);
  all(".scroll, aside", fresh).forEach((each, at) => offsets[at] && each.scrollTo(...offsets[at]));
  const sorted = all("th", old).findIndex((each) => each.ariaSort && each.querySelector("[data-sort]"));
  if (sorted >= 0) sortBy(all("th", fresh)[sorted], all("th", old)[sorted].ariaSort);
  const moved = anchor && document.getElementById(anchor.id);
  scrollTo(scrollX, moved ? scrollY + moved.getBoundingClientRect().top - anchorTop : height);
  (focused.isConnected ? focused : all(focusable, fresh)[focusedAt])?.focus({ preventScroll: true });
}

let isPressed = false;
on("pointerdown", () => (isPressed = true));
for (const kind of ["pointerup", "pointercancel"]) on(kind, () => (isPressed = false));

async function keepCurrent() {
  const began = Date.now();
  const pending = main().querySelector("[data-pending]");
  const isReading = isPressed || !getSelection().isCollapsed || document.activeElement.matches("select");
  try {
    if (pending) {
      if (!isPressed) await refresh(pending.dataset.pending);
      return setTimeout(keepCurrent, 50);
    }
    if ("state" in main().dataset && !document.hidden && !isReading) {
      const response = await fetch("/rollbook/state");
      if (response.ok && (await response.text()) !== main().dataset.state) await refresh();
    }
  } catch (error) {
    if (pending) pending.textContent = `This could not be loaded, and is tried again: ${error.message}`;
  }
  setTimeout(keepCurrent, Math.max(POLL_MS, 3 * (Date.now() - began)));
}

async function post(address) {
  try {
    const response = await fetch(address, { method: "POST" });
    const page = parse(await response.text());
    if (!response.ok) return say(`Not saved: ${(page.querySelector("[data-error]") || page.body).textContent}`);
  } catch {
    return say("Not saved: the explorer does not answer. Start it again with 'rollbook ui'.");
  }
  say("");
  await refresh();
  if (main().querySelector("[data-top]")) scrollTo(0, 0);
}

// The mark nearest to the pointer, so that a dot need not be hit and never hides its neighbour.
function nearestMark(event) {
  const chart = event.target.closest?.("figure svg");
  if (!chart || event.target.matches("rect")) return event.target.closest?.("figure svg a");
  let [nearest, least] = [null, 30];
  for (const dot of all("circle", chart)) {
    const box = dot.getBoundingClientRect();
    const distance = Math.hypot(box.x + box.width / 2 - event.clientX, box.y + box.height / 2 - event.clientY);
    if (distance < least) [nearest, least] = [dot.parentNode, distance];
  }
  return nearest;
}

const tip = Object.assign(document.createElement("div"), { className: "tip", hidden: true });
document.body.append(tip);
on("pointermove", (event) => {
  const mark = nearestMark(event);
  document.querySelector(".near")?.classList.remove("near");
  tip.hidden = !mark;
  if (!mark) return;
  mark.classList.add("near");
  tip.textContent = mark.getAttribute("aria-label");
  tip.style.left = `${Math.max(0, Math.min(event.clientX + 12, innerWidth - tip.offsetWidth - 20))}px`;
  tip.style.top = `${event.clientY + 16}px`;
});

// To the next turn of a kind in the outline, which may be in another part of the episode.
function jump(kind) {
  if (kind === "outline") return Object.assign(document.querySelector("[data-fold=outline]"), { open: true }).scrollIntoView();
  const links = all(`.outline a.${kind}`);
  const turn = (link) => Number(link.hash.replace("#turn-", ""));
  const top = (section) => section.getBoundingClientRect().top;
  const sections = all("article > section");
  const current = document.querySelector(".jumped");
  const isInView = current && top(current) >= 0 && top(current) < innerHeight;
  const passed = isInView ? current : sections.findLast((section) => top(section) < 60);
  const last = passed ? Number(passed.id.slice(5)) : Number(sections[0].id.slice(5)) - 1;
  (links.find((link) => turn(link) > last) || links[0])?.click();
}

function showTurn(id) {
  document.querySelector(".jumped")?.classList.remove("jumped");
  const section = document.getElementById(id);
  section?.classList.add("jumped");
  section?.scrollIntoView();
}

function sortBy(heading, order) {
  for (const other of heading.parentNode.children) other.ariaSort = other === heading ? order : null;
  const rows = all("tbody tr", heading.closest("table"));
  const text = (row) => row.cells[heading.cellIndex].textContent;
  const sign = order === "ascending" ? 1 : -1;
  const compare = (a, b) => {
    if (!heading.matches(".n")) return sign * a.localeCompare(b, "en", { numeric: true });
    return isNaN(a) || isNaN(b) ? isNaN(a) - isNaN(b) : sign * (a - b); // missing values go last
  };
  rows[0]?.parentNode.append(...rows.sort((a, b) => compare(text(a), text(b))));
}

// A saved file keeps each page that was opened as it is, and so its folds, order and filter too.
const saved = { pages: new Map(all("[data-address]").map((page) => [page.dataset.address, page])) };
function openSaved() {
  const wanted = history.state?.address ?? location.hash.slice(1);
  const address = (saved.address = saved.pages.has(wanted) ? wanted : [...saved.pages.keys()][0]);
  const [old, source] = [main(), saved.pages.get(address)];
  old.height = scrollY;
  const page = (source.page ??= source.content?.querySelector("main") || old);
  for (const table of all("[data-members]:empty", page)) {
    const rows = document.getElementById("rows").content.cloneNode(true);
    table.append(rows.querySelector("thead"));
    table.createTBody().append(...table.dataset.members.split(" ").map((id) => rows.getElementById(`episode-${id}`)));
  }
  if (page.querySelector("[data-members]")) saved.list = address;
  restoreFolds(page);
  if (page !== old) old.replaceWith(page);
  scrollTo(0, page.height || 0);
}

function goToSaved(hash) {
  try {
    history.pushState({ address: hash.slice(1) }, "", hash);
  } catch {
    history.pushState({ address: hash.slice(1) }, ""); // MLflow's frame cannot change its address
  }
  openSaved();
}

function moveInSavedList(step) {
  if (!(step && saved.list)) return saved.list ? goToSaved(`#${saved.list}`) : history.back();
  const links = all("tr:not([hidden]) a.episode", saved.pages.get(saved.list).page).map((a) => a.getAttribute("href"));
  const next = links[links.indexOf(`#${saved.address}`) + step];
  if (next) goToSaved(next);
}

on("click", async (event) => {
  const fold = event.target.closest("summary")?.parentNode;
  if (fold?.dataset.fold) kept[`fold ${fold.dataset.fold}`] = fold.open ? "closed" : "open";
  const direct = event.target.closest("a");
  const link = (event.detail && nearestMark(event)) || direct;
  const address = link?.getAttribute("href");
  if (address?.startsWith("#turn-")) {
    event.preventDefault();
    showTurn(address.slice(1));
  } else if (link && (isSaved || link !== direct)) {
    event.preventDefault(); // inside MLflow's frame a plain link would leave the page
    if (address) isSaved ? goToSaved(address) : location.assign(address);
  }
  const button = event.target.closest("button");
  const { post: target, copy, jump: kind, move, sort } = button?.dataset ?? {};
  if (kind) jump(kind);
  if (move) moveInSavedList(Number(move));
  if (sort === "") sortBy(button.parentNode, button.parentNode.ariaSort === "descending" ? "ascending" : "descending");
  if (target) await post(target);
  if (copy) {
    const source = document.getElementById(copy);
    source.closest("details").open = true;
    await navigator.clipboard?.writeText(source.textContent);
    button.textContent = navigator.clipboard ? "Copied" : "See below";
  }
});

on("input", ({ target }) => {
  if ("draft" in target.dataset) kept[`draft ${location.search}`] = target.value;
  if (!("filter" in target.dataset)) return;
  const words = target.value.toLowerCase().split(/\s+/);
  for (const row of all("tbody tr", main())) {
    const source = saved.pages.get(row.querySelector("a").getAttribute("href").slice(1));
    const text = (row.textContent + (source.page || source.content).textContent).toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
});

on("submit", (event) => {
  const form = event.target;
  if ("download" in form.dataset) return;
  const filled = [...new FormData(form)].filter(([name, value]) => value || name === "value");
  const query = new URLSearchParams(filled);
  event.preventDefault();
  if (form.querySelector("[data-draft]")) delete kept[`draft ${location.search}`];
  if (form.dataset.post) post(`${form.dataset.post}?${query}`);
  else location.assign(`${form.getAttribute("action") || location.pathname}?${query}`);
});

on("keydown", (event) => {
  const field = event.target.closest("input:not([type=checkbox]), select, textarea");
  if (field && event.key === "Enter" && (event.ctrlKey || event.metaKey)) field.form?.requestSubmit();
  if (field && event.key === "Escape") field.blur();
  if (field || event.ctrlKey || event.metaKey || event.altKey) return;
  const target = all("[data-key]").find((each) => each.dataset.key === event.key);
  if (!target || (event.repeat && target.dataset.post)) return;
  event.preventDefault();
  if (target.matches("input, textarea")) target.focus();
  else target.click();
});

if (isSaved) {
  history.scrollRestoration = "manual";
  [...saved.pages.values()][0].page = main();
  addEventListener("popstate", openSaved);
  openSaved();
} else {
  // After Back, a form says what the page shows, unless a query was typed and never run.
  const forms = all("form:not(#ticked)");
  for (const form of forms) form.autocomplete = "off";
  addEventListener("pageshow", ({ persisted }) => {
    if (persisted) all("form:not(#ticked)").forEach((form) => form.reset());
    for (const field of all("[data-draft]")) field.value = kept[`draft ${location.search}`] ?? field.value;
  });
  if (innerWidth <= 760) document.querySelector("[data-fold=outline]")?.removeAttribute("open");
  restoreFolds(main());
  if (performance.getEntriesByType("navigation")[0]?.type === "navigate") {
    if (location.hash.startsWith("#turn-")) showTurn(location.hash.slice(1));
    else document.querySelector("article mark")?.scrollIntoView({ block: "center" });
  }
  keepCurrent();
}
