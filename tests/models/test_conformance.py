"""What every registered model must do, on the task that it names. Nothing here is per model."""

import longhand
import numpy as np
import pytest
from numpy.testing import assert_allclose

import trialwise as tw
from trialwise.compiler.instructions import DOUBLE, SINGLE
from trialwise.modeling.binding import BoundModel


@pytest.mark.parametrize("model", tw.MODELS.values(), ids=tw.MODELS)
class TestEveryModel:
    @pytest.fixture
    def study(self, model):
        return tw.simulate(model.task, model, 40, seed=2)

    @pytest.mark.slow
    def test_passes_check_model(self, model):
        assert len(tw.check_model(model, recovery=False).checks) > 3 + len(model.parameters)

    @pytest.mark.slow
    def test_gradient_matches_finite_differences(self, model, study):
        expected = longhand.compute_finite_differences(study.trials, model, study.parameters)
        assert_allclose(tw.gradient(study.trials, model, study.parameters), expected, 1e-5, 1e-6)

    @pytest.mark.slow
    def test_link_scale_gradient_matches_finite_differences(self, model, study):
        kernel = BoundModel(model, study.trials, linked=True).compile_likelihood(
            DOUBLE, gradient=True
        )
        link_values = np.random.default_rng(0).normal(size=study.parameters.shape)
        for k, step in enumerate(1e-6 * np.eye(link_values.shape[1])):
            numeric_gradient = (
                kernel.compute_totals(link_values + step)
                - kernel.compute_totals(link_values - step)
            )[:, 0] / 2e-6
            assert_allclose(
                kernel.compute_totals(link_values)[:, 1 + k], numeric_gradient, 1e-5, 1e-5
            )

    @pytest.mark.slow
    def test_simulated_choices_follow_the_likelihood(self, model):
        """Only then is the expected gradient zero at the true parameters."""
        study = tw.simulate(model.task, model, 1000, seed=3)
        score = tw.gradient(study.trials, model, study.parameters)
        assert (score.mean().abs() < 4 * score.sem()).all()
        perturbed_score = tw.gradient(study.trials, model, study.parameters * 0.9)
        assert (perturbed_score.mean().abs() > 8 * perturbed_score.sem()).any()

    @pytest.mark.slow
    def test_trials_add_up_to_the_total(self, model, study):
        signals = tw.signals(study.trials, model, study.parameters)
        total = tw.log_likelihood(study.trials, model, study.parameters)
        assert_allclose(signals.groupby("participant")["log_likelihood"].sum(), total, 1e-12)

    @pytest.mark.slow
    @pytest.mark.parametrize(
        ("participant_count", "trials", "beta"),
        [(9, 200, 1e4), (9, 200, 1e8), (3, 5000, 5), (1, 30, 5)],
    )
    def test_fast_kernel_agrees_with_float64(self, model, participant_count, trials, beta):
        task = {
            "bandit": tw.Reversal(1, trials, ("reward",)),
            "discounting": tw.Discounting(trials, min_amount=0.3, max_amount=1),  # of unit size
        }.get(model.kind.name) or type(model.task)(trials=trials)
        study = tw.simulate(task, model, participant_count, seed=4)
        truth = study.parameters
        truth[truth.filter(like="beta").columns] = beta
        link_values = np.stack(
            [p.link.forward(truth[name]) for name, p in model.parameters.items()], axis=1
        )
        bound = BoundModel(model, study.trials, linked=True)
        fast, exact = (
            bound.compile_likelihood(p, gradient=True).compute_totals(link_values)
            for p in (SINGLE, DOUBLE)
        )
        # Log densities of ratings have both signs, so their sum can be near 0.
        terms = tw.signals(study.trials, model, truth)["log_likelihood"].abs()
        magnitude = terms.groupby(study.trials.participant_index).sum()
        assert (np.abs(fast[:, 0] - exact[:, 0]) <= 2e-6 * magnitude).all()
        scale = np.abs(exact).max(axis=1, keepdims=True)
        tolerance = 1e-4 if "noise" in truth else 1e-5  # a small SD amplifies rounding errors
        assert_allclose(fast / scale, exact / scale, atol=1e-3 if beta > 100 else tolerance)

    @pytest.mark.slow
    @pytest.mark.filterwarnings("ignore::trialwise.ConvergenceWarning")  # the chains are short
    def test_parameters_are_recovered(self, model):
        study = tw.simulate(model.task, model, 64, seed=5)
        fit = tw.fit(study.trials, model, chains=2, draws=500, max_iterations=300, workers=1)
        population = fit.population.set_index("name")
        for name, parameter in model.parameters.items():
            truth, estimates = (
                parameter.link.forward(t[name]) for t in (study.parameters, fit.participants)
            )
            mu = population.loc[f"mu_{name}"]
            assert abs(mu["mean"] - truth.mean()) < 3 * mu["sd"], name
            assert mu["sd"] < parameter.mean_prior[1] / 3, name  # or the prior alone would pass
            assert np.corrcoef(truth, estimates)[0, 1] > 0.4, name  # by chance, under 1 in 1,000
