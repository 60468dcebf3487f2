"""The registry of task kinds. A kind is one module, and one entry in `KINDS`."""

from trialwise.tasks import bandit, discounting, mood, two_step

# A table whose columns suit several kinds is read as the first, which is also the default.
KINDS = {
    kind.name: kind
    for kind in (bandit.BANDIT, two_step.TWO_STEP, discounting.DISCOUNTING, mood.MOOD)
}
