"""The Stan programs' models in NumPyro: non-centred, vectorised over participants, default NUTS.

It runs one chain in each process, on one thread, and counts no compilation.
"""

import os
import time
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np

import trialwise as tw

CHAIN_COUNT = 4


def pad_sequences(trials):
    """Each column as [trial, sequence], padded with NaN, and each sequence's participant index."""
    sequence, table = trials.get_sequence_ids(), trials.table
    trial_index = table.groupby(sequence).cumcount().to_numpy()
    columns = {}
    for name in (*trials.kind.responses, trials.kind.outcome):
        columns[name] = np.full((trial_index.max() + 1, sequence.max() + 1), np.nan)
        columns[name][trial_index, sequence] = table[name]
    columns[trials.kind.outcome] /= trials.outcome_scale
    return columns, trials.participant_index[np.unique(sequence, return_index=True)[1]]


def compute_bandit_log_likelihood(p, columns):
    import jax
    import jax.numpy as jnp

    is_answered, chose_second = ~np.isnan(columns["choice"]), columns["choice"] == 2
    alpha_pos, alpha_neg = (p.get(name, p.get("alpha")) for name in ("alpha_pos", "alpha_neg"))

    def scan_trial(state, trial):
        (q1, q2, previous), (is_answered, chose_second, outcome) = state, trial
        error = outcome - jnp.where(chose_second, q2, q1)
        change = is_answered * jnp.where(error >= 0, alpha_pos, alpha_neg) * error
        signed_choice = jnp.where(is_answered, 2.0 * chose_second - 1, previous)
        return (
            q1 + ~chose_second * change,
            q2 + chose_second * change,
            signed_choice,
        ), q2 - q1 + p.get("gamma", 0) * previous

    zero = jnp.zeros(is_answered.shape[1])
    _, difference = jax.lax.scan(
        scan_trial, (zero,) * 3, (is_answered, chose_second, np.nan_to_num(columns["outcome"]))
    )
    return (
        is_answered * jax.nn.log_sigmoid((2.0 * chose_second - 1) * p["beta"] * difference)
    ).sum()


def compute_two_step_log_likelihood(p, columns):
    import jax
    import jax.numpy as jnp

    # Options and states are one-hot, as [trial, option, participant] and so on.
    first, state, second = (
        np.stack([columns[name] == 1, columns[name] == 2], axis=1).astype("f4")
        for name in ("choice1", "state", "choice2")
    )
    cell, complete = state[:, :, None] * second[:, None], second.sum(axis=1)

    def scan_trial(carry, trial):
        (q1, q2, previous), (first, state, cell, complete, reward) = carry, trial
        best, value = q2.max(axis=1), (cell * q2).sum(axis=(0, 1))
        difference1 = (
            p["w"] * 0.4 * (best[1] - best[0]) + (1 - p["w"]) * (q1[1] - q1[0]) + p["p"] * previous
        )
        difference2 = (state * (q2[:, 1] - q2[:, 0])).sum(axis=0)
        error = reward - value
        q1 += first * complete * p["alpha1"] * (value - q1 + p["lam"] * error)
        previous = jnp.where(first.any(axis=0), first[1] - first[0], previous)
        return (q1, q2 + cell * p["alpha2"] * error, previous), (difference1, difference2)

    start = jnp.zeros(first.shape[1:]), jnp.zeros(cell.shape[1:]), jnp.zeros(first.shape[2])
    trials = first, state, cell, complete, np.nan_to_num(columns["reward"])
    _, differences = jax.lax.scan(scan_trial, start, trials)
    return sum(
        (
            one_hot.sum(axis=1)
            * jax.nn.log_sigmoid((one_hot[:, 1] - one_hot[:, 0]) * p[beta] * difference)
        ).sum()
        for one_hot, beta, difference in zip(
            (first, second), ("beta1", "beta2"), differences, strict=True
        )
    )


def run_chain(name, columns, participant_index, seed):
    os.environ["XLA_FLAGS"] = "--xla_cpu_multi_thread_eigen=false intra_op_parallelism_threads=1"
    import jax
    import numpyro
    from numpyro import distributions
    from numpyro.infer import MCMC, NUTS, init_to_uniform

    declared = tw.MODELS[name].parameters
    inverses = {"logit": jax.nn.sigmoid, "log": jax.numpy.exp, "identity": lambda x: x}

    def model():
        prior_sds = np.array([parameter.mean_prior[1] for parameter in declared.values()], float)
        mu = numpyro.sample("mu", distributions.Normal(0, prior_sds))
        sigma = numpyro.sample("sigma", distributions.HalfNormal(np.ones(len(prior_sds))))
        z = numpyro.sample(
            "z", distributions.Normal(np.zeros((participant_index.max() + 1, len(prior_sds))))
        )
        linked = (mu + sigma * z)[participant_index].T
        p = {n: inverses[declared[n].link.name](x) for n, x in zip(declared, linked, strict=True)}
        numpyro.factor(
            "choices",
            (
                compute_two_step_log_likelihood
                if "state" in columns
                else compute_bandit_log_likelihood
            )(p, columns),
        )

    def run_sampler(iteration_count):
        start = time.process_time()
        sampler = NUTS(model, init_strategy=init_to_uniform(radius=0.5))
        mcmc = MCMC(
            sampler, num_warmup=iteration_count, num_samples=iteration_count, progress_bar=False
        )
        mcmc.run(jax.random.key(seed))
        draws = np.hstack([mcmc.get_samples()[level] for level in ("mu", "sigma")])
        return draws, time.process_time() - start

    run_sampler(2)  # loads what is compiled only once
    (_, compile_seconds), (draws, seconds) = run_sampler(3), run_sampler(1000)
    return draws, seconds - compile_seconds


def sample_posterior(model, trials):
    """The population's means and SDs as [quantity, chain, draw], and the CPU seconds."""
    arguments = [model, *pad_sequences(trials)]
    with ProcessPoolExecutor(mp_context=get_context("spawn"), max_tasks_per_child=1) as pool:
        futures = [pool.submit(run_chain, *arguments, seed) for seed in range(CHAIN_COUNT)]
        draws, seconds = zip(*(future.result() for future in futures), strict=True)
    return np.moveaxis(draws, -1, 0), sum(seconds)
