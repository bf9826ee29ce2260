// Sends the box's prompt to the server's own API, and shows the answer as it comes.
let underWay = null;

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  // A connection that breaks and one that closes too early mean the same to the reader.
  const read = () => reader.read().catch(() => ({ done: true }));
  for (let part = await read(); !part.done; part = await read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The answer was cut short, because the connection ended.");
}

async function ask(form, signal) {
  const { model, prompt, temperature, max_tokens, token } = Object.fromEntries(new FormData(form));
  const models = form.elements.model;
  const isChat = models.selectedOptions[0].dataset.prompts === "chat";
  const [answer, pace] = ["answer", "pace"].map((id) => document.getElementById(id));
  const began = performance.now();
  const route = new URL(isChat ? "v1/chat/completions" : "v1/completions", location.origin + location.pathname);
  const reply = await fetch(route, {
    method: "POST",
    signal,
    // The API refuses the page's password, and the browser would then forget it.
    credentials: "omit",
    headers: { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) },
    body: JSON.stringify({
      model,
      ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
      temperature: Number(temperature),
      max_tokens: Number(max_tokens),
      stream: true,
      stream_options: { include_usage: true },
    }),
  });
  if (reply.status === 501) {
    throw new Error(`This port only shows the page. Prompts go to ${models.dataset.rest || "the REST port"}.`);
  }
  if (reply.status === 401) document.getElementById("token").hidden = false;
  if (!reply.ok) {
    // A proxy's refusal is not JSON.
    const body = await reply.json().catch(() => null);
    throw new Error(body?.error?.message ?? `The server answered with status ${reply.status}.`);
  }
  let reason = null;
  let isThinking = false;
  const first = performance.now() - began;
  for await (const { choices, usage, error, system_fingerprint: step } of eventsOf(reply)) {
    if (error) throw new Error(`The answer was cut short: ${error.message}`);
    reason = choices[0]?.finish_reason ?? reason;
    const { reasoning_content: reasoning, content } = choices[0]?.delta ?? { content: choices[0]?.text };
    // The reasoning is shown as the model wrote it, between its tags.
    if (reasoning) answer.append(isThinking ? "" : "<think>\n", reasoning);
    isThinking ||= Boolean(reasoning);
    if (content) answer.append(isThinking ? "\n</think>\n\n" : "", content);
    isThinking &&= !content;
    if (usage) {
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      pace.textContent = `${usage.completion_tokens} token${usage.completion_tokens === 1 ? "" : "s"} in ${seconds} s, the first after ${first.toFixed(0)} ms, from ${step}`;
      if (reason === "length") {
        const limit = usage.completion_tokens < Number(max_tokens) ? "the end of the model's context" : "the most tokens";
        pace.prepend(`Cut short at ${limit}. `);
        pace.className = "warn";
      }
    }
  }
}

document.addEventListener("submit", async (event) => {
  if (event.target.id !== "try") return;
  event.preventDefault();
  if (underWay) return underWay.abort();
  const [answer, pace, send] = ["answer", "pace", "send"].map((id) => document.getElementById(id));
  underWay = new AbortController();
  answer.textContent = pace.textContent = pace.className = "";
  send.textContent = "Stop";
  // Stop must work whatever the fields hold by then.
  event.target.noValidate = true;
  try {
    await ask(event.target, underWay.signal);
  } catch (error) {
    pace.textContent = underWay.signal.aborted ? "Stopped." : error.message;
    pace.className = underWay.signal.aborted ? "" : "bad";
  }
  underWay = null;
  event.target.noValidate = false;
  send.textContent = "Send";
});
