"""Samples the hierarchical posterior, in which participants are conditionally independent.

Each iteration makes these moves, all of which leave the exact posterior invariant:

1. `gibbs`: a Gibbs update of the coefficients and SDs, given the participants.
2. `metropolis` and `participant_hmc`: Metropolis-Hastings, then Hamiltonian Monte Carlo (HMC), for
   every participant at once, given the population.
3. `joint_hmc`: HMC of the population in the non-centred parameterisation (`noncentered`).

Moves 2 and 3 take their metric (mass matrix) from a normal approximation to each participant's
likelihood (`whitening`), which `warmup` adapts. A poor approximation costs speed, not correctness.
"""
