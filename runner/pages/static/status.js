// Fetches this page again and again, and swaps in the parts that have changed.
const PAUSE_MS = 2000;
const TIMEOUT_MS = 10000;
const silence = document.getElementById("silence");
let heardAt = new Date();

const FOCUSABLE = "a, button, input, select";

class Refusal extends Error {}

const programOf = (page) => page.getElementById("heading")?.dataset.program;

// What the reader has done to a part outlasts its update.
function replace(part, next) {
  const scrolled = [...part.querySelectorAll(".scroll")].map((e) => [e.scrollLeft, e.scrollTop]);
  const focused = part.contains(document.activeElement) ? document.activeElement : null;
  const place = [...part.querySelectorAll(FOCUSABLE)].indexOf(focused);
  const chosen = part.value;
  part.replaceWith(next);
  next.querySelectorAll(".scroll").forEach((e, index) => e.scrollTo(...(scrolled[index] ?? [0, 0])));
  if (chosen && [...next.options].some((option) => option.value === chosen)) next.value = chosen;
  if (focused) {
    const all = [...next.querySelectorAll(FOCUSABLE)];
    const same = all.find((e) => e.href && e.href === focused.href);
    (same ?? all[place] ?? next).focus({ preventScroll: true });
  }
}

async function refresh() {
  // Not location.href, which fetch refuses if the token was typed into it.
  // The query asks for a refusal that opens no sign-in box, since the box would hold the fetch.
  const reply = await fetch(`${location.origin}${location.pathname}?refresh`, {
    signal: AbortSignal.timeout(TIMEOUT_MS),
  });
  if (reply.status === 401) {
    throw new Refusal("The daemon is running, but refuses this page's token. Reload to give another.");
  }
  if (!reply.ok) throw new Refusal(`The daemon answers, but with status ${reply.status}.`);
  const fresh = new DOMParser().parseFromString(await reply.text(), "text/html");
  const program = programOf(fresh);
  if (!program) throw new Refusal("Another program now answers at this address.");
  // Another command or release has other parts and other scripts.
  if (program !== programOf(document)) return location.reload();
  document.title = fresh.title;
  const selection = getSelection();
  const isLast = Boolean(fresh.querySelector("[data-ended]"));
  for (const part of document.querySelectorAll("[data-live]")) {
    const next = fresh.getElementById(part.id);
    part.removeAttribute("data-held");
    if (!next || part.isEqualNode(next)) continue;
    // Someone may be copying a reason. Neither health nor the last word is held back for that.
    const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
    if (isSelected && part.id !== "heading" && !isLast) part.setAttribute("data-held", "");
    else replace(part, next);
  }
}

async function loop() {
  try {
    await refresh();
    heardAt = new Date();
    silence.hidden = true;
  } catch (error) {
    const cause =
      error instanceof Refusal
        ? error.message
        : `The daemon has not answered since ${heardAt.toLocaleTimeString()}. ` +
          "It has ended, or cannot be reached.";
    silence.textContent = `${cause} This is the last that it said.`;
    // A job that has said its last word is expected to be gone, until it is started again.
    silence.hidden = !(error instanceof Refusal) && Boolean(document.querySelector("[data-ended]"));
  }
  document.body.classList.toggle("stale", !silence.hidden);
  setTimeout(loop, PAUSE_MS);
}

setTimeout(loop, PAUSE_MS);
