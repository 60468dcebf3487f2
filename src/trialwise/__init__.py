"""trialwise: computational psychiatry from trial files to results.

import trialwise as tw

trials = tw.read_trials("trials.csv", participants="participants.csv")
fit = tw.fit(trials, "hybrid", by="group")
"""

import lazy_loader

from trialwise.core.version import __version__ as __version__

# The public names are listed in __init__.pyi, and load on first use so that --help is quick.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
