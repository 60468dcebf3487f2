"""`trialwise check`"""

from trialwise.cli.flags import TrialsPath
from trialwise.cli.reading_flags import DEFAULT_READING, ReadingFlags
from trialwise.cli.terminal import print_table


def check(trials: TrialsPath, /, *, reading: ReadingFlags = DEFAULT_READING) -> None:
    """Read a table of trials, and print a summary of how it was parsed."""
    from trialwise.data.summary import summarize_trials

    print_table(summarize_trials(reading.read_trials(trials)).items())
