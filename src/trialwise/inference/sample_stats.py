"""ArviZ's `sample_stats` group, and when its divergences undermine a fit."""

from collections.abc import Sequence

import numpy as np
import xarray as xr

from trialwise.inference.design.plan import Plan
from trialwise.inference.mcmc.runner import TrajectoryStatistics

# Stan warns at one divergence, but here the jittered step sizes are adapted so that about 28% of
# trajectories are rejected, and other moves cover the high-curvature regions. Ordinary fits diverge
# in up to 5% of joint trajectories, and 7% of a participant's. Above these limits, divergences are
# most of the joint move's rejections, or nearly all of a participant's.
MAX_JOINT_DIVERGENCE_RATE, MAX_PARTICIPANT_DIVERGENCE_RATE = 0.15, 0.25


def build_dataset(plan: Plan, statistics: Sequence[TrajectoryStatistics]) -> xr.Dataset:
    """`statistics` has an item for each of the plan's groups."""
    chain_count, draw_count = statistics[0].by_draw["diverging"].shape
    participants = plan.trials.participants.index.to_numpy(str)
    divergences, step_sizes = np.empty(len(participants), np.int64), np.empty(len(participants))
    for group, mask in zip(statistics, plan.members.values(), strict=True):
        divergences[mask] = group.participant_divergences
        step_sizes[mask] = group.participant_step_sizes
    variables = {
        name: (["chain", "draw", "group"], np.stack([s.by_draw[name] for s in statistics], -1))
        for name in statistics[0].by_draw
    }
    variables["divergences_by_participant"] = (["participant"], divergences)
    variables["step_size_by_participant"] = (["participant"], step_sizes)
    dataset = xr.Dataset(
        variables,
        {
            "chain": np.arange(chain_count),
            "draw": np.arange(draw_count),
            "participant": participants,
        },
    )
    if None in plan.members:
        return dataset.squeeze("group")
    return dataset.assign_coords(group=np.array(list(plan.members)))


def describe_excess_divergences(
    plan: Plan, statistics: Sequence[TrajectoryStatistics]
) -> list[str]:
    """A notice for each group whose joint move, or any participant, diverges too often."""
    notices = []
    for (group, mask), stats in zip(plan.members.items(), statistics, strict=True):
        trajectory_count = stats.by_draw["iteration_count"].sum()
        joint_count, counts = stats.by_draw["divergence_count"].sum(), stats.participant_divergences
        joint_rate, max_rate = joint_count / trajectory_count, counts.max() / trajectory_count
        if joint_rate <= MAX_JOINT_DIVERGENCE_RATE and max_rate <= MAX_PARTICIPANT_DIVERGENCE_RATE:
            continue
        participant = plan.trials.participants.index[mask][int(counts.argmax())]
        notices.append(
            f"Too many trajectories diverged{'' if group is None else f' in group {group}'}, so "
            f"the draws may miss part of the posterior. Of {trajectory_count:,} after warm-up, "
            f"{joint_count:,} diverged for the population ({joint_rate:.1%}; limit "
            f"{MAX_JOINT_DIVERGENCE_RATE:.0%}), and {counts.max():,} for the worst participant, "
            f"{participant} ({max_rate:.1%}; limit {MAX_PARTICIPANT_DIVERGENCE_RATE:.0%}). The "
            "likelihood jumps, is undefined or curves sharply near the estimates. Make the rule "
            "smooth in its parameters, or exclude that region with narrower priors or a simpler "
            "model, and check that the conclusions hold."
        )
    return notices
