"""Options of model fitting and symptom correlations."""

from trialwise.options.base import Option, OptionModel
from trialwise.options.execution import SeedOptions, WorkerOptions

PARAMETER_SCALES = ("link", "natural")
# Enough for the convergence targets, and a cap so that one hard data set cannot stall a study.
SIMULATION_SAMPLING = {"draws": 250, "max_iterations": 20_000}
_NOTES = {name: f" ({value} in a simulated study)" for name, value in SIMULATION_SAMPLING.items()}


class ModelOptions(OptionModel):
    fix = Option("numbers", None, "Hold a parameter at a value.", example={"start": 0})
    free = Option("names", None, "Estimate a parameter that the model fixes.")


class PredictorOptions(OptionModel):
    by = Option(str, None, "A column whose groups each get their own means and SDs.")
    formula = Option(
        "texts", None, 'Predictors of parameters, as in "w ~ group + age", or "~ group" for all.'
    )
    reference = Option(
        "texts", None, "LEVEL or COLUMN=LEVEL: the reference level. By default, the controls."
    )


class EstimatorOptions(SeedOptions, WorkerOptions):
    method = Option(
        ("mcmc", "vi", "em", "map", "mle", "pooled"),
        "mcmc",
        "mcmc, vi or em with a population; map or mle for each person; or pooled.",
    )
    adjust = Option(
        bool,
        True,
        "Give every parameter the predictors, and report the named ones. Giving them to the named "
        "ones alone can create false effects.",
    )
    correlated = Option("names", False, "all, or the parameters that may correlate across people.")
    priors = Option(
        "pairs",
        None,
        "By name: on the population or, for map, on a parameter, such as beta(2,2) for alpha.",
        example={"mu_alpha": "normal(0,5)"},
    )
    bounds = Option("intervals", None, "For mle, map and pooled.", example={"beta": [0, 20]})
    starts = Option(int, 30, "Starting points for an optimiser.", (1, 10_000))
    chains = Option(int, 4, "Chains for each group.", (2, 256))
    draws = Option(int, 1000, f"Draws to keep from each chain{_NOTES['draws']}.", (50, 100_000))
    max_iterations = Option(int, 100_000, f"Per chain{_NOTES['max_iterations']}.", (10, 10**9))


class FitOptions(PredictorOptions, EstimatorOptions):
    bayes_factors = Option(bool, True, "Compute a Bayes factor for each effect, which takes time.")


class SymptomOptions(OptionModel):
    covariates = Option("names", None, "Columns to adjust for.", example=["age", "iq"])
    first_stage = Option(str, "map", "How per-person estimates are fitted: map or mle.")
    scale = Option(PARAMETER_SCALES, "link", "Of those estimates. The link is logit or log.")
    parameters = Option(None, None, "The parameters to test. By default, all but `start`.")
    hierarchical = Option(None, True, "Also estimate the correlations inside the hierarchy.")
    correction = Option(None, "holm", "For the multiple two-stage tests.")
