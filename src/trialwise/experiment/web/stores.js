// Storage backends. Each trial is queued in localStorage, and removed only once acknowledged.

class FatalError extends Error {}

const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));

async function retryUntilSuccess(operation) {
  for (;;) {
    try {
      return await operation();
    } catch (error) {
      if (error instanceof FatalError) throw error;
      await sleep(500);
    }
  }
}

function createRandomHex() {
  const bytes = [...crypto.getRandomValues(new Uint8Array(16))];
  return bytes.map((byte) => byte.toString(16).padStart(2, "0")).join("");
}

class Progress {
  // `sessionId` distinguishes two uses of one ID, such as a pilot and the main session.
  constructor(participant, schedule, sessionId) {
    this.participant = participant;
    this.storageKey = `trialwise ${experiment.identity} ${sessionId} ${participant}`;
    const initialState = { schedule, done: 0, runs: 0, tallies: {}, rows: [] };
    this.state = JSON.parse(localStorage.getItem(this.storageKey)) ?? initialState;
    this.state.tab = createRandomHex(); // the newest tab owns the ID, and any older one stops
    localStorage.setItem(this.storageKey, JSON.stringify(this.state));
  }

  save() {
    const stored = JSON.parse(localStorage.getItem(this.storageKey));
    if (stored && stored.tab !== this.state.tab) throw new FatalError(experiment.text.id_in_use);
    localStorage.setItem(this.storageKey, JSON.stringify(this.state));
  }

  add(row) {
    this.state.rows.push(row);
    this.state.done += 1;
    this.save();
  }
}

class DownloadStore {
  async open(participant, schedule) {
    return (this.progress = new Progress(participant, schedule, location.pathname));
  }

  async flush() {}

  finish(message) {
    const { participant, state } = this.progress;
    const stem = `sub-${participant.replace(/^sub-/, "").replaceAll("_", "-")}_task-${experiment.task}`;
    const files = experiment.isScanner ? [] : [[`${stem}.csv`, state.rows, ",", ""]];
    for (const run of experiment.isScanner ? new Set(state.rows.map((row) => row.run)) : []) {
      const rows = state.rows.filter((row) => row.run === run);
      files.push([`${stem}_run-${run}_events.tsv`, rows, "\t", "n/a"]);
    }
    const links = files.map(([name, rows, separator, missingValue]) => {
      const formatCell = (value) =>
        typeof value === "string" && /[^\w-]|^-/.test(value)
          ? `"${value.replace(/^[=+@-]/, "'$&").replaceAll('"', '""')}"`
          : (value ?? missingValue);
      const cells = rows.map((row) => experiment.columns.map((column) => formatCell(row[column])));
      const text = [experiment.columns, ...cells].map((line) => `${line.join(separator)}\n`);
      const label = files.length > 1 ? name : experiment.text.download;
      const link = createElement("a", "", createElement("button", "", label));
      return Object.assign(link, { href: URL.createObjectURL(new Blob(text)), download: name });
    });
    showMessage(message, ...links);
  }
}

class RemoteStore {
  pendingFlush = Promise.resolve();

  flush() {
    const { state } = this.progress;
    this.pendingFlush = this.pendingFlush.then(async () => {
      while (state.rows.length) {
        await retryUntilSuccess(() => this.send(state.rows[0], state.done - state.rows.length));
        state.rows.shift();
        this.progress.save();
      }
    });
    return this.pendingFlush;
  }
}

class ServerStore extends RemoteStore {
  async post(url, fields) {
    const response = await fetch(url, {
      method: "POST",
      headers: { "Content-Type": "application/json" },
      body: JSON.stringify({ ...this.credentials, ...fields }),
      signal: AbortSignal.timeout(10000),
    });
    if (response.status === 409) throw new FatalError(experiment.text.id_in_use);
    if (response.status >= 400 && response.status < 500) {
      throw new FatalError(experiment.text.fault);
    }
    if (!response.ok) throw new Error(response.statusText);
    return response.json();
  }

  send(row, index) {
    return this.post("trial", { row, index });
  }

  async open(participant, schedule) {
    const token = localStorage.getItem("trialwise browser") ?? createRandomHex();
    localStorage.setItem("trialwise browser", token);
    this.credentials = { participant, token, identity: experiment.identity };
    const requestStart = () => retryUntilSuccess(() => this.post("start", { schedule }));
    this.progress = new Progress(participant, schedule, (await requestStart()).journal);
    await this.flush();
    Object.assign(this.progress.state, await requestStart());
    this.progress.save();
    return this.progress;
  }

  finish(message) {
    showMessage(message);
  }
}

class JatosStore extends RemoteStore {
  async send(row, index) {
    const record = { ...row, trialwise_sent_as: `${jatos.studyResultId}-${index}` };
    try {
      await jatos.appendResultData(`${JSON.stringify(record)}\n`);
    } catch (reason) {
      // JATOS has closed this run, or its result is full. A retry would never succeed.
      throw /is invalid|failed: 4(00|03|13)/.test(reason)
        ? new FatalError(experiment.text.fault)
        : reason;
    }
  }

  async open(participant, schedule) {
    this.progress = new Progress(participant, schedule, `JATOS ${jatos.studyResultId}`);
    await this.flush();
    return this.progress;
  }

  finish(message) {
    showMessage(message);
    jatos.startNextComponent(); // after the last one, this ends the study
  }
}
