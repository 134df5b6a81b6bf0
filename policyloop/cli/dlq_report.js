// The page's state is its address. A control changes the address, and `draw` shows what the address says.
// Users' text enters the page only as text nodes and attribute values, so it is never markup.
"use strict";

const $ = id => document.getElementById(id);
const {letters, values, scope} = JSON.parse($("data").textContent);
const narrow = matchMedia("(max-width: 56rem)");

const PAGE = 100; // letters listed at a time
const ROWS = 8; // of a table, until all are asked for
const MAX_ROWS = 500;
const COLOURS = 5; // one for each top cause; the rest share a sixth
const MAX_IDS = 500; // in a command
const SPANS = [
  [1, "a second"], [5, "5 seconds"], [15, "15 seconds"], [60, "a minute"], [300, "5 minutes"], [900, "15 minutes"],
  [1800, "30 minutes"], [3600, "an hour"], [10800, "3 hours"], [21600, "6 hours"], [86400, "a day"],
  [604800, "a week"], [2592000, "30 days"], [31557600, "a year"], [31557600000, "a millennium"],
];
const TILES = new Map([
  ["ready", "ready to redrive"],
  ["paused", "waiting for approval"],
  ["unknown", "with an unknown write"],
  ["undelivered", "not yet delivered"],
]);
const TAGS = {
  paused: "waits for approval", answered: "answered", unknown: "unknown write", nested: "nested", copy: "copy",
};

// The letters, made ready to be filtered.

const options = new Map(values.map(([name, value, option]) => [`${name}=${value}`, option]));
const names = [...new Set(values.map(([name]) => name))];
for (const letter of letters) {
  letter.values = new Map(letter.values.map(index => values[index]));
  letter.cause = JSON.stringify([letter.values.get("rule"), letter.values.get("tool")]);
}
const topCauses = grouped(letters, letter => letter.cause).slice(0, COLOURS).map(([cause]) => cause);
const contextNames = names.filter(name => name.startsWith("context."));
const usualKey = contextNames.find(name => /tenant/i.test(name)) ?? contextNames[0] ?? "policy";

function colourOf(cause) {
  return topCauses.includes(cause) ? topCauses.indexOf(cause) : COLOURS;
}

// The largest group comes first.
function grouped(some, keyOf) {
  const groups = new Map();
  for (const letter of some) {
    const key = keyOf(letter);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(letter);
  }
  return [...groups].sort((a, b) => b[1].length - a[1].length);
}

// The address.

function address() {
  return new URLSearchParams(location.hash.slice(1));
}

function isValueFilter(name) {
  return ["state", "rule", "tool", "policy"].includes(name) || name.startsWith("context.");
}

function filters() {
  const given = address();
  const moment = name => Date.parse(given.get(name)) / 1000;
  return {
    pairs: [...given].filter(([name]) => isValueFilter(name)),
    marks: given.getAll("is"),
    since: moment("since") || -Infinity,
    until: moment("until") || Infinity,
    words: (given.get("q") ?? "").toLowerCase().split(/[\s"\p{C}]+/u).filter(Boolean),
    onlyPartial: given.has("partial"),
  };
}

// A change of null takes a filter away. A list stands for several values.
function changed(changes) {
  const next = address();
  for (const [name, value] of Object.entries(changes)) {
    next.delete(name);
    for (const each of [value ?? []].flat()) next.append(name, each);
  }
  return `#${next}`;
}

function choose(changes) {
  history.pushState(null, "", changed({open: null, ...changes}));
  if (narrow.matches) $("overview").open = false;
  redraw();
  scrollTo(0, 0);
}

function toggle(pairs) {
  const isSet = Object.entries(pairs).every(([name, value]) => address().get(name) === value);
  choose(isSet ? Object.fromEntries(Object.keys(pairs).map(name => [name, null])) : pairs);
}

function clear() {
  choose(Object.fromEntries([...address().keys()].filter(name => name !== "by").map(name => [name, null])));
}

// Choosing letters.

function passes(letter, {pairs, marks, since, until}) {
  return letter.at >= since && letter.at < until
    && pairs.every(([name, value]) => letter.values.get(name) === value)
    && marks.every(mark => letter.marks.includes(mark));
}

function hasWords(letter, words) {
  if (!words.length) return true;
  letter.text ??= [
    letter.id, letter.why, letter.words ?? "", ...letter.values.values(),
    ...(letter.facts ?? []).map(([, value]) => value),
    ...(letter.story ?? []).map(([, label, text]) => `${label} ${text}`),
  ].join("\n").toLowerCase();
  return words.every(word => letter.text.includes(word));
}

// Small parts.

function element(tag, properties, ...children) {
  const made = Object.assign(document.createElement(tag), properties);
  made.append(...children);
  return made;
}

function button(onclick, properties, ...children) {
  return element("button", {onclick, ...properties}, ...children);
}

function number(count) {
  return count.toLocaleString("en");
}

function counted(count) {
  return `${number(count)} ${count === 1 ? "letter" : "letters"}`;
}

function iso(seconds) {
  return new Date(seconds * 1000).toISOString().replace(".000", "");
}

function when(seconds) {
  return iso(seconds).slice(0, 19).replace("T", " ");
}

function short(name) {
  return name.replace(/^context\./, "");
}

function step(why, command) {
  const code = element("code", {}, command);
  const copy = button(async () => {
    getSelection().selectAllChildren(code); // a page on plain http has no clipboard
    await navigator.clipboard?.writeText(command);
    copy.textContent = navigator.clipboard ? "Copied" : "Selected";
  }, {}, "Copy");
  return element("div", {className: "step"}, element("p", {className: "dim small"}, why), element("div", {}, code, copy));
}

// The overview.

function drawTiles(chosen, {marks}) {
  const total = element("b", {}, number(chosen.length));
  const all = button(clear, {title: "Clear the filters"}, total, chosen.length === 1 ? "letter" : "letters");
  $("tiles").replaceChildren(all, ...[...TILES].map(([mark, label]) => {
    const isSet = marks.includes(mark);
    const count = chosen.filter(letter => letter.marks.includes(mark)).length;
    const next = isSet ? marks.filter(each => each !== mark) : [...marks, mark];
    return button(() => choose({is: next}), {id: mark, ariaPressed: isSet}, element("b", {}, number(count)), label);
  }));
}

function drawChips({pairs, marks, since, until, onlyPartial}) {
  const chips = [
    ...marks.map(mark => [TILES.get(mark) ?? mark, {is: marks.filter(each => each !== mark)}]),
    ...pairs.map(([name, value]) => [`${short(name)}: ${value || "(none)"}`, {[name]: null}]),
  ];
  const times = [["from", since], ["until", until]].filter(([, moment]) => isFinite(moment));
  if (times.length) chips.push([times.map(([word, at]) => `${word} ${when(at)}`).join(" "), {since: null, until: null}]);
  if (onlyPartial) chips.push(["not searched in full", {partial: null}]);
  $("chips").replaceChildren(...chips.map(([text, changes]) =>
    button(() => choose(changes), {title: "Take this filter away"}, element("span", {className: "cut"}, text))));
}

// The spans of time that the chart and the table share. Letters come newest first.
function slotsOf(chosen) {
  const newest = chosen[0].at;
  const oldest = chosen.at(-1).at;
  const most = narrow.matches ? 14 : 30;
  const [span, unit] = SPANS.find(([span]) => (newest - oldest) / span < most);
  const first = Math.floor(oldest / span);
  const count = Math.floor(newest / span) - first + 1;
  return {
    unit,
    count,
    start: index => (first + index) * span,
    split(some) {
      const slots = Array.from({length: count}, () => []);
      for (const letter of some) slots[Math.floor(letter.at / span) - first].push(letter);
      return slots;
    },
  };
}

function slotButton(slots, index, count, more, ...children) {
  const {since, until} = filters();
  const span = {since: iso(Math.max(since, slots.start(index))), until: iso(Math.min(until, slots.start(index + 1)))};
  const title = `${[...Object.values(more), when(slots.start(index))].join(", ")}: ${counted(count)}`;
  return button(() => choose({...span, ...more}), {title, ariaLabel: title, disabled: !count}, ...children);
}

function axis(slots) {
  const ends = [0, slots.count].map(index => element("span", {}, when(slots.start(index)).replace(/:00$/, "")));
  return element("p", {className: "axis dim small"}, ...ends);
}

function drawChart(chosen, slots) {
  const bars = slots.split(chosen);
  const peak = Math.max(...bars.map(bar => bar.length));
  const buttons = bars.map((bar, index) => {
    const parts = grouped(bar, letter => colourOf(letter.cause)).sort(([a], [b]) => a - b).map(([colour, some]) =>
      element("i", {className: `c${colour}`, style: `height: ${100 * some.length / peak}%`}));
    return slotButton(slots, index, bar.length, {}, ...parts);
  });
  $("chart").replaceChildren(
    element("p", {className: "dim small"}, `Each bar spans ${slots.unit}, in UTC. The tallest has ${counted(peak)}.`),
    element("div", {className: "bars"}, ...buttons),
    axis(slots),
  );
}

const unfolded = new Set(); // the tables that show all their rows

function drawTable(id, groups, drawRow, ...after) {
  const shown = groups.slice(0, unfolded.has(id) ? MAX_ROWS : ROWS);
  const rest = `${number(groups.length - shown.length)} more`;
  if (groups.length > shown.length && unfolded.has(id)) {
    after.push(element("p", {className: "dim"}, `${rest}: search for the one that you want.`));
  } else if (groups.length > shown.length) {
    after.push(button(() => { unfolded.add(id); draw(); }, {}, `Show ${rest}`));
  }
  $(id).replaceChildren(...shown.map(([key, some]) => drawRow(key, some)), ...after);
}

function drawCauses(chosen) {
  drawTable("causes", grouped(chosen, letter => letter.cause), (cause, some) => {
    const [rule, tool] = JSON.parse(cause);
    return button(() => toggle({rule, tool}), {className: "row", title: `${rule} ${tool}`},
      element("span", {className: "cut"}, `${rule} `, element("span", {className: "dim"}, tool)),
      element("span", {className: "number"}, number(some.length)),
      element("i", {className: `c${colourOf(cause)}`, style: `width: ${100 * some.length / chosen.length}%`}));
  });
}

function drawGroups(chosen, slots) {
  const key = names.includes(address().get("by")) ? address().get("by") : usualKey;
  $("key").value = key;
  const groups = grouped(chosen.filter(letter => letter.values.has(key)), letter => letter.values.get(key));
  const peaks = groups.slice(0, MAX_ROWS).flatMap(([, some]) => slots.split(some).map(slot => slot.length));
  const peak = Math.max(...peaks);
  const without = chosen.filter(letter => !letter.values.has(key)).length;
  const note = element("p", {className: "dim small", hidden: !without}, `${counted(without)} with no ${short(key)}.`);
  drawTable("groups", groups, (value, some) => {
    const cells = slots.split(some).map((slot, index) => {
      const cell = slotButton(slots, index, slot.length, {[key]: value});
      cell.style.setProperty("--heat", `${slot.length && 15 + 85 * slot.length / peak}%`);
      cell.tabIndex = -1; // the row's name and the chart's bar do the same
      return cell;
    });
    return element("div", {className: "row"},
      button(() => toggle({[key]: value}), {className: "cut", title: value}, value || "(none)"),
      element("span", {className: "number"}, number(some.length)),
      element("span", {className: "cells"}, ...cells));
  }, note);
}

// Commands. Values come quoted from dlq_next.py; only a search's words are quoted here.

function command(verb, ...parts) {
  return ["policyloop dlq", verb, scope.store, ...parts].filter(Boolean).join(" ");
}

function idsOf(some) {
  const ids = some.map(letter => letter.id);
  return ids.some(id => id.startsWith("-")) ? ["--", ...ids] : ids;
}

// The report's own filters and the page's, as options. They end at the time of the report, as the page does.
function optionsOf({pairs, since, until}, hasState) {
  const chosen = {...scope.options};
  for (const [name, value] of pairs) chosen[name] = options.get(`${name}=${value}`);
  if (!hasState) delete chosen.state;
  since = Math.max(since, scope.since ?? -Infinity);
  until = Math.min(until, scope.until);
  return [...Object.values(chosen).flat(), isFinite(since) && `--since ${iso(since)}`, `--until ${iso(until)}`];
}

function drawBulk(chosen, wanted) {
  // A command by options must take no letter that the page has left out. Where it would, the letters are named.
  function selection(some, hasState, isTaken) {
    const pairs = wanted.pairs.filter(([name]) => hasState || name !== "state");
    const byOptions = letters.filter(letter => passes(letter, {...wanted, pairs, marks: []}) && isTaken(letter));
    const seesAll = !scope.search && (hasState || scope.hasAllDue);
    if (seesAll && byOptions.length === some.length) return ["", optionsOf(wanted, hasState)];
    return [some.length > MAX_IDS ? ` (the oldest ${MAX_IDS} of them)` : "", idsOf(some.slice(-MAX_IDS))];
  }
  const steps = [];
  const isReady = letter => letter.marks.includes("ready");
  const ready = chosen.filter(isReady);
  if (ready.length) {
    const [note, parts] = selection(ready, false, isReady);
    steps.push(step(`See what a redrive would take${note}`, command("redrive", "--dry-run", ...parts)));
    steps.push(step(`Redrive ${counted(ready.length)}${note}`, command("redrive", scope.app, ...parts)));
  }
  const [note, parts] = selection(chosen, true, () => true);
  steps.push(step(`Export ${counted(chosen.length)}${note}`, command("export", "-o letters.jsonl", ...parts)));
  if (chosen.some(letter => letter.marks.includes("undelivered"))) {
    steps.push(step("Deliver all that the store owes its targets", command("flush")));
  }
  $("bulk").lastChild.replaceChildren(...steps);
}

function drawPartial(partial, wanted) {
  $("partial").hidden = !partial.length;
  if (!partial.length) return;
  const words = `'${[scope.search, ...wanted.words].join(" ").trim().replaceAll("'", "'\\''")}'`;
  const show = button(() => choose({partial: "1"}), {hidden: wanted.onlyPartial}, "Show them");
  $("partial").replaceChildren(
    element("p", {}, `${counted(partial.length)} may match too: this page has only part of the text. `, show),
    step("To search all of it", command("report", `--search ${words}`, ...optionsOf(wanted, true), "-o found.html")),
  );
}

// The list.

function table(className, rows) {
  const cells = rows.flatMap(([kind, label, text]) =>
    [element("dt", {className: kind}, label), element("dd", {className: kind}, text)]);
  const made = element("dl", {className});
  for (const cell of cells) made.append(cell); // there can be more than a call takes arguments
  return made;
}

function details(letter) {
  const pairs = [...letter.values].filter(([, value]) => value).map(([name, value]) =>
    button(() => choose({[name]: value}), {className: "cut", title: "Filter by this"}, `${short(name)}: ${value}`));
  const parts = [element("p", {className: "pairs small"}, ...pairs)];
  const whole = command("show", "--full", ...idsOf([letter]));
  if (!letter.story) {
    const why = letter.problem ?? "There was no room for this conversation.";
    return [...parts, element("p", {}, why), step("Read it, and what to do next", whole)];
  }
  return [
    ...parts,
    table("facts", letter.facts.map(([name, value]) => [name === "warning" ? name : "", name, value])),
    ...letter.steps.map(([why, typed]) => step(why, typed)),
    table("story", letter.story),
    step("Read it with nothing left out", whole),
  ];
}

function listed(letter) {
  const [rule, tool] = JSON.parse(letter.cause);
  const state = letter.values.get("state");
  const tags = letter.marks.filter(mark => mark in TAGS).map(mark => [mark, TAGS[mark]]);
  if (!["open", "paused"].includes(state)) tags.push(["", state]);
  const owner = $("key").value.startsWith("context.") && letter.values.get($("key").value);
  const summary = element("summary", {},
    element("i", {className: `c${colourOf(letter.cause)}`}),
    element("span", {className: "cut"}, element("b", {}, rule), ` ${tool}`),
    element("time", {className: "small", title: "UTC"}, when(letter.at).slice(narrow.matches ? 5 : 0)),
    element("span", {className: "why cut dim"},
      ...tags.map(([mark, text]) => element("span", {className: `tag ${mark}`}, text)),
      owner ? `${owner} · ${letter.why}` : letter.why));
  const made = element("details", {className: "letter", open: address().get("open") === letter.id}, summary);
  made.dataset.id = letter.id;
  made.ontoggle = () => {
    if (made.open && made.children.length === 1) made.append(...details(letter));
    if (made.open || address().get("open") === letter.id) {
      history.replaceState(null, "", changed({open: made.open ? letter.id : null}));
    }
  };
  return made;
}

function drawList(chosen) {
  const list = $("letters");
  function extend(count) {
    for (const letter of chosen.slice(list.children.length, count)) list.append(listed(letter));
    $("more").hidden = list.children.length === chosen.length;
  }
  list.replaceChildren();
  extend(Math.max(PAGE, chosen.findIndex(letter => letter.id === address().get("open")) + 1));
  $("more").onclick = () => extend(list.children.length + PAGE);
}

function draw() {
  const wanted = filters();
  const candidates = letters.filter(letter => passes(letter, wanted));
  const partial = candidates.filter(letter => !letter.isWhole && !hasWords(letter, wanted.words));
  const chosen = wanted.onlyPartial ? partial : candidates.filter(letter => hasWords(letter, wanted.words));
  const focused = document.activeElement.id;

  drawTiles(chosen, wanted);
  drawChips(wanted);
  drawPartial(partial, wanted);
  for (const id of ["chart", "causes", "groups"]) $(id).replaceChildren();
  if (chosen.length) {
    const slots = slotsOf(chosen);
    drawChart(chosen, slots);
    drawCauses(chosen);
    drawGroups(chosen, slots);
    drawBulk(chosen, wanted);
  }
  $("bulk").hidden = !chosen.length;
  const share = chosen.length < letters.length ? `${number(chosen.length)} of ` : "";
  $("count").value = chosen.length ? `${share}${counted(letters.length)}, newest first` : "No letters match.";
  drawList(chosen);
  if (focused) $(focused).focus({preventScroll: true});
}

function redraw() {
  $("search").value = address().get("q") ?? "";
  draw();
}

function start() {
  $("overview").open = !narrow.matches;
  redraw();
  document.querySelector(".letter[open]")?.scrollIntoView();
}

$("scope").textContent = scope.text;
$("key").append(...names.map(name => new Option(short(name), name)));
$("key").onchange = () => {
  history.replaceState(null, "", changed({by: $("key").value}));
  draw();
};
$("search").oninput = () => {
  history.replaceState(null, "", changed({q: $("search").value || null, partial: null, open: null}));
  draw();
};
onpopstate = redraw;
narrow.onchange = start;
start();
