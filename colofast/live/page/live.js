// The server paces the frames and holds the settings; this draws the one and mirrors the other.
// Names and messages come from a model's files, so they only ever reach the page as text nodes.

const NUMBERS = ["seed", "steps", "guidance", "fps"];
const RECONNECT_MS = 1000;
const element = (id) => document.getElementById(id);

let socket;
let choices = new Map(); // attribute -> its values, each with its radio button
let state = null; // the server's last word on the settings
let lastChange = null; // { number, sentAt, revision }, until a frame shows it
let changesSent = 0;
let drawn = false;

function duration(milliseconds) {
  return milliseconds < 1000 ? `${milliseconds.toFixed(0)} ms` : `${(milliseconds / 1000).toFixed(1)} s`;
}

function showStatus() {
  let [kind, text] = ["live", "Live"];
  if (socket.readyState !== WebSocket.OPEN) [kind, text] = ["stopped", "Not connected"];
  else if (state?.failure) [kind, text] = ["stopped", "Stopped"];
  else if (!drawn) [kind, text] = ["waiting", "Generating the first frames"];
  else if (lastChange) [kind, text] = ["waiting", "Applying your change"];
  element("status").dataset.state = kind;
  if (element("status").textContent !== text) element("status").textContent = text;
}

function showText(id, text) {
  element(id).textContent = text ?? "";
  element(id).hidden = !text;
}

function change(settings) {
  lastChange = { number: ++changesSent, sentAt: performance.now(), revision: Infinity };
  socket.send(JSON.stringify({ number: lastChange.number, change: settings }));
  showStatus();
}

function attributeControl({ name, values }, index) {
  const group = document.createElement("fieldset");
  group.appendChild(document.createElement("legend")).append(name);
  const buttons = new Map();
  for (const value of [null, ...values]) {
    const button = Object.assign(document.createElement("input"), { type: "radio", name: `attribute-${index}` });
    button.addEventListener("change", () => change({ label: { [name]: value } }));
    const label = group.appendChild(document.createElement("label"));
    label.className = value === null ? "choice any" : "choice";
    label.append(button, value ?? "any");
    buttons.set(value, button);
  }
  choices.set(name, buttons);
  return group;
}

function showModel({ description, attributes, limits }) {
  element("model").textContent = description;
  choices = new Map();
  element("attributes").replaceChildren(...attributes.map(attributeControl));
  for (const name of NUMBERS) {
    const [min, max] = limits[name];
    Object.assign(element(name), { min, max });
    Object.assign(element(`${name}-slider`) ?? {}, { min: Math.ceil(min), max });
  }
  element("controls").disabled = false;
}

function showState(next) {
  const previous = state;
  state = next;
  const answered = lastChange?.number === next.answered && lastChange.revision === Infinity;
  if (answered) lastChange = next.refusal ? null : { ...lastChange, revision: next.revision };
  if (next.failure) lastChange = null;

  for (const [name, buttons] of choices) {
    buttons.get(Object.hasOwn(next.settings.label, name) ? next.settings.label[name] : null).checked = true;
  }
  for (const name of NUMBERS) {
    const value = next.settings[name];
    if (value === previous?.settings[name] && !(answered && next.refusal)) continue; // someone may be typing there
    element(name).value = Number(value.toFixed(3));
    if (element(`${name}-slider`)) element(`${name}-slider`).value = value;
  }
  showText("refusal", next.refusal);
  element("failure-text").textContent = next.failure ?? "";
  element("failure").hidden = !next.failure;
  if (next.failure) clearMeasurements();
}

function clearMeasurements() {
  for (const id of ["rate", "latency", "response"]) element(id).textContent = "–";
}

// A frame is one line of JSON, then a PNG or JPEG file.
async function showFrame(buffer) {
  const bytes = new Uint8Array(buffer);
  const end = bytes.indexOf(10);
  const facts = JSON.parse(new TextDecoder().decode(bytes.subarray(0, end)));
  const image = await createImageBitmap(new Blob([bytes.subarray(end + 1)]));
  const canvas = element("video");
  if (canvas.width !== image.width || canvas.height !== image.height) {
    Object.assign(canvas, { width: image.width, height: image.height });
  }
  canvas.getContext("2d").drawImage(image, 0, 0);
  image.close();
  canvas.hidden = false;
  canvas.dataset.frame = facts.number;
  canvas.dataset.revision = facts.revision;
  drawn = true;
  if (state.failure) return; // one of the last frames made before it

  element("rate").textContent = facts.rate.toFixed(facts.rate < 1 ? 2 : 1);
  element("rate-note").textContent = facts.held ? "held back by the frame rate limit" : "as fast as the model runs";
  element("latency").textContent = duration(1000 * facts.latency);
  if (lastChange && facts.revision >= lastChange.revision) {
    element("response").textContent = duration(performance.now() - lastChange.sentAt);
    lastChange = null;
  }
}

async function receive(source, data) {
  try {
    if (typeof data !== "string") return await showFrame(data);
    const message = JSON.parse(data);
    if (message.model) showModel(message.model);
    showState(message);
  } finally {
    // The server sends only a few messages ahead of these receipts, so a slow tab skips frames and hoards none.
    if (source.readyState === WebSocket.OPEN) source.send("received");
    showStatus();
  }
}

function connect() {
  const address = new URL(`stream${location.search}`, location.href);
  address.protocol = address.protocol.replace("http", "ws");
  const source = (socket = new WebSocket(address));
  source.binaryType = "arraybuffer";
  let turn = Promise.resolve(); // decoding is asynchronous, and frames must stay in order
  source.onmessage = ({ data }) => (turn = turn.then(() => receive(source, data)).catch(console.error));
  source.onclose = ({ reason }) =>
    turn.then(() => {
      [state, lastChange, drawn] = [null, null, false];
      element("controls").disabled = true;
      element("failure").hidden = true;
      showText("refusal", reason || "The server does not answer. This page will carry on when it does.");
      clearMeasurements();
      showStatus();
      setTimeout(connect, RECONNECT_MS);
    });
}

for (const name of NUMBERS) {
  const [box, slider] = [element(name), element(`${name}-slider`)];
  box.addEventListener("change", () => change({ [name]: box.valueAsNumber })); // the server judges it
  slider?.addEventListener("input", () => (box.value = slider.value));
  slider?.addEventListener("change", () => change({ [name]: slider.valueAsNumber }));
}
element("new-seed").addEventListener("click", () => change({ seed: Math.floor(Math.random() * 1e6) }));
element("retry").addEventListener("click", () => change({}));
connect();
