// Sends the box's prompt to the server's own API, and shows the answer as it comes.
let underWay = null;

async function* eventsOf(reply) {
  const reader = reply.body.pipeThrough(new TextDecoderStream()).getReader();
  let unread = "";
  for (let part = await reader.read(); !part.done; part = await reader.read()) {
    const events = (unread + part.value).split("\n\n");
    unread = events.pop();
    for (const data of events.map((event) => event.slice("data: ".length))) {
      if (data === "[DONE]") return;
      yield JSON.parse(data);
    }
  }
  throw new Error("The answer was cut short.");
}

async function ask(form, signal) {
  const { prompt, temperature, max_tokens, token } = Object.fromEntries(new FormData(form));
  const isChat = form.dataset.prompts === "chat";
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
      ...(isChat ? { messages: [{ role: "user", content: prompt }] } : { prompt }),
      temperature: Number(temperature),
      max_tokens: Number(max_tokens),
      stream: true,
      stream_options: { include_usage: true },
    }),
  });
  if (reply.status === 501) {
    throw new Error(`This port only shows the page. Prompts go to ${form.dataset.rest || "the REST port"}.`);
  }
  if (reply.status === 401) document.getElementById("token").hidden = false;
  if (!reply.ok) throw new Error((await reply.json()).error.message);
  const first = performance.now() - began;
  for await (const { choices, usage, error, system_fingerprint: step } of eventsOf(reply)) {
    if (error) throw new Error(error.message);
    answer.append(choices[0]?.delta?.content ?? choices[0]?.text ?? "");
    if (usage) {
      const seconds = ((performance.now() - began) / 1000).toFixed(1);
      pace.textContent = `${usage.completion_tokens} tokens in ${seconds} s, the first after ${first.toFixed(0)} ms, from ${step}`;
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
  try {
    await ask(event.target, underWay.signal);
  } catch (error) {
    pace.textContent = underWay.signal.aborted ? "Stopped." : error.message;
    pace.className = underWay.signal.aborted ? "" : "bad";
  }
  underWay = null;
  send.textContent = "Send";
});
