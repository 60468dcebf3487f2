"""The random seed and the computing resources, which most analyses share."""

from trialwise.options.base import Option, OptionModel


class SeedOptions(OptionModel):
    seed = Option(int, 1, "The same seed gives the same result.", (0, 2**63 - 1), allow_none=True)


class WorkerOptions(OptionModel):
    workers = Option(int, None, "How many cores to use. By default, all.", (1, 1024))
    progress = Option(None, None, "A callback that takes an activity and its completed fraction.")


class ClusterOptions(WorkerOptions):
    scheduler = Option(str, None, "The address of a Dask scheduler, to use in place of this host.")
