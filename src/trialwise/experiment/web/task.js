// Interprets a script of screens, as a jsPsych plugin. It contains no task-specific logic.

const HALF_FRAME_MS = 8;
const waitForFrame = () => new Promise(requestAnimationFrame);
const toSeconds = (ms) => Math.round(ms * 10) / 1e4;

function loadScript(src) {
  return new Promise((onload, reject) => {
    const onerror = () => reject(new Error(`Cannot load ${src}`));
    document.head.append(Object.assign(document.createElement("script"), { src, onload, onerror }));
  });
}

class UnitPlugin {
  static info = { name: "trialwise-unit", version: "1", parameters: {}, data: {} };
  static player;

  constructor(jsPsych) {
    this.keyboard = jsPsych.pluginAPI;
  }

  async trial(display, _, onLoad) {
    onLoad();
    await UnitPlugin.player.playUnit(display, this.keyboard);
  }
}

class Player {
  constructor(script, progress, store) {
    Object.assign(this, { script, progress, store });
    this.frameTime = -Infinity;
    this.timeOrigin = performance.now();
    this.units = this.getRemainingUnits();
    this.unitIndex = 0;
    document.addEventListener("visibilitychange", () => (this.wasHidden = true));
  }

  // After a reload: the remaining trials, preceded by the resume page.
  getRemainingUnits() {
    const { units, resume } = this.script;
    const { done } = this.progress.state;
    if (!done) return units;
    const next = units.filter((unit) => unit.row)[done];
    if (!next) return [];
    const index = units.indexOf(next);
    if (!units[index - 1].opens) return [resume, ...units.slice(index)];
    return [{ steps: resume.steps.slice(0, 1) }, ...units.slice(index - 1)];
  }

  async playUnit(display, keyboard) {
    const unit = this.units[this.unitIndex];
    const row = { ...unit.row };
    const stepQueue = [...unit.steps];
    let move = 1;
    this.wasHidden = false;
    while (stepQueue.length) {
      if (this.saveError) throw this.saveError;
      const step = this.script.steps[stepQueue.shift()];
      const branch = await this.playStep(step, row, Boolean(unit.row), display, keyboard);
      if (!branch) continue;
      Object.assign(row, branch.record);
      stepQueue.unshift(...branch.then);
      move = Math.min(move, branch.move);
      if (branch.tally) {
        const { tallies } = this.progress.state;
        tallies[branch.tally] = (tallies[branch.tally] ?? 0) + 1;
        this.progress.save();
      }
    }
    this.unitIndex += move;
  }

  // Screens change only within an animation frame, whose time is then their onset.
  async playStep(step, row, isSaved, display, keyboard) {
    if (performance.now() - this.frameTime > HALF_FRAME_MS) this.frameTime = await waitForFrame();
    const onset = this.frameTime;
    const screen = drawScreen(step.screen, this.progress.participant);
    display.replaceChildren(screen);
    Object.assign(row, step.record);
    if (step.onset) row[step.onset] = toSeconds(onset - this.timeOrigin);
    if (step.saves && isSaved) this.save(row);

    const end = step.seconds === null ? Infinity : onset + 1000 * step.seconds;
    const response = this.listenForResponse(step, screen, keyboard, end);
    while (!response.name && this.frameTime < end - HALF_FRAME_MS) {
      this.frameTime = await waitForFrame();
    }
    keyboard.cancelAllKeyboardResponses();
    if (step.lasted) row[step.lasted] = toSeconds(this.frameTime - onset);
    if (response.name && step.rt) {
      Object.assign(row, { [step.rt]: toSeconds(response.time - onset), [step.key]: response.key });
    }
    if (response.name === "trigger") {
      this.timeOrigin = response.time;
      this.run = this.progress.state.runs + 1;
    }
    return step.branches?.[response.name ?? "missed"];
  }

  listenForResponse(step, screen, keyboard, end) {
    const response = {};
    const acceptResponse = (name, key) => {
      const time = performance.now();
      if (!response.name && time <= end) Object.assign(response, { name, key, time });
    };
    for (const [name, key] of Object.entries(experiment.keys)) {
      if (!step.branches?.[name]) continue;
      keyboard.getKeyboardResponse({
        valid_responses: [key],
        // A scanner's trigger interface can send keydown events without any keyup.
        allow_held_key: name === "trigger",
        callback_function: () => acceptResponse(name, key),
      });
      screen.querySelector(`[data-side=${name}]`)?.addEventListener("pointerdown", (event) => {
        event.preventDefault(); // or keyboard focus would be lost when this screen is removed
        acceptResponse(name, event.pointerType);
      });
    }
    return response;
  }

  save(row) {
    const { participant, state } = this.progress;
    const run = experiment.isScanner ? { run: (state.runs = this.run) } : {};
    const metadata = { participant, schedule: state.schedule, ...experiment.constants, ...run };
    this.progress.add({ ...row, ...state.tallies, ...metadata, hidden: Number(this.wasHidden) });
    this.store.flush().catch((error) => (this.saveError = error));
  }
}

// A number at the end of a short ID assigns schedules in rotation. Other IDs are hashed.
function selectSchedule(participant, query) {
  const requested = query.schedule ?? participant.match(/^.{0,12}?(\d{1,4})$/)?.[1];
  const hashed = [...participant].reduce((sum, c) => (sum * 31 + c.charCodeAt(0)) % 1000003, 0);
  const number = /^\d{1,6}$/.test(requested) ? Number(requested) : hashed;
  return ((number + experiment.schedules - 1) % experiment.schedules) + 1;
}

function promptForId(warning) {
  const input = createElement("input", "");
  Object.assign(input, { required: true, autocomplete: "off" });
  const label = createElement("label", "", experiment.text.ask_id, input);
  const button = createElement("button", "", experiment.text.start);
  const form = createElement("form", "", label, button);
  showMessage(warning, form);
  input.focus();
  return new Promise((resolve) => {
    form.onsubmit = (event) => {
      event.preventDefault();
      resolve(input.value.trim());
    };
  });
}

async function getParticipantId(query, isJatos) {
  let participant = query[experiment.idParameter] ?? (isJatos ? String(jatos.workerId) : undefined);
  while (!new RegExp(`^${experiment.idPattern}$`).test(participant ?? "")) {
    participant = await promptForId(participant === undefined ? "" : experiment.text.bad_id);
  }
  if (!isJatos) {
    const url = new URL(location);
    url.searchParams.set(experiment.idParameter, participant);
    history.replaceState(null, "", url); // so that a reload resumes
  }
  return participant;
}

// On a Cyrillic layout, or an AZERTY one's digits, a key is matched by its physical code.
function remapPhysicalKey(event) {
  const key = event.code.match(/^(?:Key|Digit)(.)$/)?.[1].toLowerCase();
  const responseKeys = Object.values(experiment.keys).map((name) => name.toLowerCase());
  const typedKey = event.key.toLowerCase();
  if (responseKeys.includes(key) && !responseKeys.includes(typedKey) && !/^[a-z0-9]$/.test(typedKey)) {
    event.target.dispatchEvent(new KeyboardEvent(event.type, { key, bubbles: true }));
  }
}

async function main() {
  const isJatos = location.pathname.includes("/publix/");
  if (isJatos) {
    await loadScript("jatos.js");
    await new Promise((resolve) => jatos.onLoad(resolve));
  }
  const query = isJatos ? jatos.urlQueryParameters : Object.fromEntries(new URL(location).searchParams);
  const participant = await getParticipantId(query, isJatos);
  const store = new (isJatos ? JatosStore : experiment.isServed ? ServerStore : DownloadStore)();
  showMessage("");
  const progress = await store.open(participant, selectSchedule(participant, query));
  await loadScript(`schedules/${progress.state.schedule}.js`);

  const player = (UnitPlugin.player = new Player(window.script, progress, store));
  const root = document.getElementById("task");
  root.replaceChildren();
  const jsPsych = initJsPsych({ display_element: root, override_safe_mode: true });
  // Keep keyboard focus after a click outside the task.
  root.addEventListener("blur", () => setTimeout(() => root.focus()));
  for (const type of ["keydown", "keyup"]) root.addEventListener(type, remapPhysicalKey);
  const unit = { type: UnitPlugin, record_data: false };
  const hasNextUnit = () => player.unitIndex < player.units.length;
  const hadUnits = hasNextUnit();
  if (hadUnits) await jsPsych.run([{ timeline: [unit], loop_function: hasNextUnit }]);
  showMessage(experiment.text.saving);
  await store.flush();
  const { end, done_before } = experiment.text;
  store.finish(hadUnits ? end : done_before.replaceAll("{participant}", participant));
}

function showError(error) {
  const detail = error instanceof FatalError ? [] : [createElement("p", "text", String(error))];
  showMessage(error instanceof FatalError ? error.message : experiment.text.fault, ...detail);
}

main().catch(showError);
