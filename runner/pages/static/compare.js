// Filters a comparison's changes, and draws only as many as the reader scrolls to.
// A model's output only ever becomes a text node. `_packed` in report.py describes the data.
const PAGE = 50;
const FIELDS_OFFERED = 100;
const TABLE_CELLS_AT_MOST = 1e6;

const byId = (id) => document.getElementById(id);
const mainFields = JSON.parse(byId("comparison").dataset.fields);
const kindBoxes = [...document.querySelectorAll(".kind input")];
const kindNames = new Map(kindBoxes.map((box) => [box.value, box.nextElementSibling.textContent]));
const searchText = (field) => `${field[2] ?? ""}\n${field[3] ?? ""}`.toLowerCase();
const searched = () => byId("search").value.trim().toLowerCase();
const hasChanged = (field) => field.length === 4;

async function unpack(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  const json = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  return new Response(json).json();
}

function element(tag, className, ...children) {
  const node = document.createElement(tag);
  node.className = className;
  node.append(...children);
  return node;
}

// For each side, whether each token is part of a longest common subsequence.
function shared(a, b) {
  const inA = a.map(() => false);
  const inB = b.map(() => false);
  let [start, endA, endB] = [0, a.length, b.length];
  for (; start < endA && start < endB && a[start] === b[start]; start++) {
    inA[start] = inB[start] = true;
  }
  while (endA > start && endB > start && a[endA - 1] === b[endB - 1]) {
    inA[--endA] = inB[--endB] = true;
  }
  const [height, width] = [endA - start + 1, endB - start + 1];
  if (height * width > TABLE_CELLS_AT_MOST) return [inA, inB];
  const longest = new Uint16Array(height * width);
  for (let i = height - 2; i >= 0; i--) {
    for (let j = width - 2; j >= 0; j--) {
      const at = i * width + j;
      longest[at] =
        a[start + i] === b[start + j]
          ? longest[at + width + 1] + 1
          : Math.max(longest[at + width], longest[at + 1]);
    }
  }
  for (let i = 0, j = 0; i < height - 1 && j < width - 1; ) {
    if (a[start + i] === b[start + j]) inA[start + i++] = inB[start + j++] = true;
    else if (longest[(i + 1) * width + j] >= longest[i * width + j + 1]) i++;
    else j++;
  }
  return [inA, inB];
}

function marked(tokens, isShared, tag) {
  const cell = element("div", "value");
  for (let from = 0, to = 0; from < tokens.length; from = to) {
    while (to < tokens.length && isShared[to] === isShared[from]) to++;
    const text = tokens.slice(from, to).join("");
    cell.append(isShared[from] ? text : element(tag, "", text));
  }
  return cell;
}

function fieldRow(field) {
  const [name, isNumbers, before, after] = field;
  const row = element("div", isNumbers ? "row numbers" : "row", element("span", "name", name));
  if (!hasChanged(field)) {
    row.append(element("div", "value same", before));
    return row;
  }
  const byWord = isNumbers || hasWords.has(name);
  const split = (text) => (byWord ? (text.match(/\s+|\S+/g) ?? []) : [...text]);
  const [a, b] = [split(before ?? ""), split(after ?? "")];
  const [inA, inB] = shared(a, b);
  const cells = [marked(a, inA, "del"), marked(b, inB, "ins")];
  [before, after].forEach((text, side) => cells[side].classList.toggle("absent", text === null));
  row.append(...cells);
  return row;
}

function article([key, kind, amount, hasNewAnswer, fields]) {
  const phrase = searched();
  // Where the answer moved, the other hypotheses and their scores are mostly noise.
  const isBrief = hasNewAnswer && !byId("whole").checked;
  const matters = (field) =>
    [...mainFields, byId("field").value].includes(field[0]) ||
    (phrase && searchText(field).includes(phrase));
  const heading = element(
    "h3",
    "",
    element("span", `badge ${kind}`, kindNames.get(kind)),
    element("span", "key", key),
  );
  if (amount) heading.append(element("small", "", amount));
  const rows = (isBrief ? fields.filter(matters) : fields).map(fieldRow);
  return element("article", kind, heading, ...rows);
}

const changes = await unpack(byId("packed").textContent).catch((error) => {
  byId("found").textContent = "Not loaded";
  byId("changes").textContent = `This browser cannot unpack the changes (${error}). Try --format csv.`;
  throw error;
});
byId("packed").remove();
const searchTexts = changes.map(([key, , , , fields]) =>
  [key.toLowerCase(), ...fields.map(searchText)].join("\n"),
);
let found = [];

function showMore() {
  const list = byId("changes");
  list.append(...found.slice(list.childElementCount, list.childElementCount + PAGE).map(article));
  byId("more").hidden = list.childElementCount >= found.length;
}

function filter() {
  const kinds = new Set(kindBoxes.filter((box) => box.checked).map((box) => box.value));
  const phrase = searched();
  const name = byId("field").value;
  found = changes.filter(
    ([, kind, , , fields], index) =>
      kinds.has(kind) &&
      searchTexts[index].includes(phrase) &&
      (!name || fields.some((field) => field[0] === name && hasChanged(field))),
  );
  byId("found").textContent = `${found.length.toLocaleString("en")} found`;
  // The new list is read from its start, however far the old one was scrolled.
  const hidden =
    document.querySelector(".controls").getBoundingClientRect().bottom -
    byId("changes").getBoundingClientRect().top;
  if (hidden > 0) scrollBy(0, -hidden);
  byId("changes").replaceChildren();
  showMore();
}

const timesChanged = new Map();
// A field that never holds a space, such as Chinese or digits, is marked by character.
const hasWords = new Set();
for (const [, , , , fields] of changes) {
  for (const field of fields) {
    if (field[2]?.includes(" ") || field[3]?.includes(" ")) hasWords.add(field[0]);
    if (hasChanged(field)) timesChanged.set(field[0], (timesChanged.get(field[0]) ?? 0) + 1);
  }
}
for (const [name, count] of [...timesChanged].slice(0, FIELDS_OFFERED)) {
  byId("field").append(new Option(`${name} changed (${count.toLocaleString("en")})`, name));
}
document.querySelector(".filters").addEventListener("input", filter);
byId("field").addEventListener("change", filter);
byId("more").addEventListener("click", showMore);
new IntersectionObserver(([entry]) => entry.isIntersecting && showMore(), {
  rootMargin: "400px",
}).observe(byId("more"));
filter();
