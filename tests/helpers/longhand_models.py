"""The further bandit models in plain Python, each written from its published equations.

A learner lives for one session. `logits` sees a trial before its choice, `respond` after it, and
`learn` only if an outcome was shown.
"""

from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pandas as pd
from scipy.special import expit, log_softmax


def compute_log_likelihood(learner, table, options, parameters):
    totals = defaultdict(float)
    for (person, _), rows in table.groupby(["participant", "session"]):
        agent = learner(SimpleNamespace(**parameters), options)
        for row in rows.dropna(subset="choice").itertuples():
            choice = int(row.choice) - 1
            if row.condition != "neutral":
                totals[person] += log_softmax(agent.compute_logits(row))[choice]
            agent.respond(row, choice)
            if pd.notna(row.outcome):
                agent.learn(row, choice, agent.get_stimuli(row)[choice])
    return list(totals.values())


def is_better(row):
    return float(row.outcome == (0 if row.condition == "avoidance" else 1))


class Delta:
    def __init__(self, p, options):
        self.p, self.options = p, options
        self.q, self.memory = defaultdict(lambda: p.start), {}

    def get_stimuli(self, row):
        if hasattr(row, "stimulus1"):
            return [row.stimulus1, row.stimulus2]
        return [(row.condition, k) for k in range(self.options)]

    def values(self, row):
        return np.array([self.q[stimulus] for stimulus in self.get_stimuli(row)])

    def compute_logits(self, row):
        return self.p.beta * self.values(row)

    def respond(self, row, choice):
        pass

    def learn(self, row, choice, chosen):
        self.q[chosen] += self.p.alpha * (row.outcome - self.q[chosen])


class Trace(Delta):
    def compute_logits(self, row):
        trace = self.memory.get(row.condition, 0)
        return self.p.beta * (self.values(row) + self.p.gamma * trace)

    def respond(self, row, choice):
        trace = self.memory.get(row.condition, 0)
        self.memory[row.condition] = trace + self.p.tau * (np.eye(self.options)[choice] - trace)


class Trace2(Trace):
    def learn(self, row, choice, chosen):
        error = row.outcome - self.q[chosen]
        self.q[chosen] += (self.p.alpha_pos if error > 0 else self.p.alpha_neg) * error


class Motor(Delta):
    def compute_logits(self, row):
        values = self.values(row)
        if row.condition in self.memory:
            values[self.memory[row.condition]] += self.p.gamma
        if "side" in self.memory:
            chosen = int(row.choice) - 1
            values[chosen if row.choice_side == self.memory["side"] else 1 - chosen] += (
                self.p.gamma_side
            )
        return self.p.beta * values

    def respond(self, row, choice):
        self.memory |= {row.condition: choice, "side": row.choice_side}


class Forgetting(Delta):
    def learn(self, row, choice, chosen):
        super().learn(row, choice, chosen)
        for other in set(self.get_stimuli(row)) - {chosen}:
            self.q[other] = (1 - self.p.decay) * self.q[other] + self.p.decay * self.p.start


class Forgone(Delta):
    def learn(self, row, choice, chosen):
        super().learn(row, choice, chosen)
        for k, other in enumerate(self.get_stimuli(row)):
            if k != choice:
                seen = row.forgone if self.options == 2 else getattr(row, f"outcome{k + 1}")
                self.q[other] += self.p.alpha_forgone * (seen - self.q[other])


class Adaptation(Delta):
    def learn(self, row, choice, chosen):
        subjective_outcome = self.p.w * is_better(row) + (1 - self.p.w) * row.outcome
        self.q[chosen] += self.p.alpha * (subjective_outcome - self.q[chosen])


class Relative(Delta):
    def learn(self, row, choice, chosen):
        context = self.memory.get(row.condition, 0)
        average = np.mean([row.outcome, *np.delete(self.values(row), choice)])
        self.q[chosen] += self.p.alpha * (row.outcome - context - self.q[chosen])
        self.memory[row.condition] = context + self.p.alpha_context * (average - context)


class PearceHall(Delta):
    def learn(self, row, choice, chosen):
        error, associability = row.outcome - self.q[chosen], self.memory.get(chosen, 1)
        self.q[chosen] += min(self.p.kappa * associability, 1) * error
        self.memory[chosen] = self.p.eta * abs(error) + (1 - self.p.eta) * associability


class LinearKalman(Delta):
    """Equations 9 to 13 of Piray and Daw."""

    def noise(self):
        return self.p.noise

    def compute_mean_update(self, row, m, k, w, v):
        return k * (row.outcome - m)

    def learn(self, row, choice, chosen):
        m, (w, v) = self.q[chosen], self.memory.get(chosen, (self.noise(), self.p.v0))
        k = (w + v) / (w + v + self.noise())
        new_m, new_w, covariance = (
            m + self.compute_mean_update(row, m, k, w, v),
            (1 - k) * (w + v),
            (1 - k) * w,
        )
        new_v = v + self.p.lam * ((new_m - m) ** 2 + w + new_w - 2 * covariance - v)
        self.q[chosen], self.memory[chosen] = new_m, (new_w, new_v)


class BinaryKalman(LinearKalman):
    """Their equations 14 to 19."""

    def noise(self):
        return self.p.omega

    def compute_mean_update(self, row, m, k, w, v):
        return np.sqrt(w + v) * (is_better(row) - expit(m))

    def compute_logits(self, row):
        return self.p.beta * expit(self.values(row))


LEARNERS = {
    "trace": Trace,
    "trace2": Trace2,
    "motor": Motor,
    "forgetting": Forgetting,
    "forgone": Forgone,
    "transfer": Delta,
    "adaptation": Adaptation,
    "relative": Relative,
    "pearce_hall": PearceHall,
    "vkf": BinaryKalman,
    "vkf_linear": LinearKalman,
}
