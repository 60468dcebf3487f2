"""Hierarchical fits: model comparison, population parameters and effects."""

from functools import partial

import pandas as pd

from trialwise.comparison.candidates import OVERALL_SCOPE
from trialwise.core.display import format_group_label
from trialwise.inference import figures
from trialwise.inference.mcmc.runner import MAX_R_HAT, MIN_ESS
from trialwise.inference.results import Fit
from trialwise.models import MODELS
from trialwise.report.formatting import (
    format_count,
    format_number,
    format_range,
    format_sentence,
    join_words,
)
from trialwise.report.section import Section
from trialwise.study.fits import Fits
from trialwise.study.inputs import Study
from trialwise.study.parts import effects, perseveration, truth
from trialwise.study.parts.sentences import (
    describe_parameter,
    format_context,
    format_truth,
    join_stem,
    warn_if_unconverged,
)

_CRITERION_LABELS = {"participant-loo": "leave-one-participant-out deviance", "loo": "LOO deviance"}
_CITATIONS = dict.fromkeys(("rl1", "rl2", "rl3", "rl4"), ("suzuki",)) | {
    name: ("daw", "voon") for name in MODELS if name.startswith("hybrid")
}
_SE_THRESHOLD = 2  # standard errors


def check_settings(study: Study, fits: Fits) -> None:
    fits.validate()


def write_section(study: Study, fits: Fits, section: Section) -> None:
    for subset in fits.subsets:
        if len(fits.models) > 1:
            _add_comparison(study, fits, subset, section)
        _add_estimates(study, fits, subset, section)
    _add_methods(fits, section)


def _format_criterion(name: str) -> str:
    return _CRITERION_LABELS.get(name, name.upper().replace("IBIC", "iBIC"))


def _add_comparison(study: Study, fits: Fits, subset: str, section: Section) -> None:
    result, context, criterion = (
        fits.compare_models(subset),
        fits.describe_subset(subset),
        fits.criteria[0],
    )
    table, label = result.table, _format_criterion(criterion)
    if study.group:
        table = table.rename(columns={study.group: "group"})
    rows = table[table["criterion"] == criterion].assign(scope=table.get("group", OVERALL_SCOPE))
    best, second = rows[rows["scope"] == OVERALL_SCOPE].head(2).to_dict("records")
    difference, se = second["difference"], second["difference_se_people"]
    is_decisive = difference > _SE_THRESHOLD * se
    caveat = "" if is_decisive else ", but not clearly"
    text = (
        f"the best of {len(fits.models)} models was {best['model']}{caveat}"
        f": its {label} was {format_number(difference)} below that of {second['model']} "
        f"(SE {format_number(se)} over participants)"
    )
    best_by_group = rows.drop_duplicates("scope").set_index("scope")["model"].drop(OVERALL_SCOPE)
    if len(others := best_by_group[best_by_group != best["model"]]):
        phrases = join_words(
            f"that of {model} in {format_group_label(group)}" for group, model in others.items()
        )
        text += f". The lowest score was {phrases}"
    elif len(best_by_group) > 1:
        text += ". It also had the lowest score in every group"
    candidates = [fits.fit_candidate(subset, name) for name in fits.models]
    for fit in candidates:
        warn_if_unconverged(section, fit, context)
    unconverged = [n for n, fit in zip(fits.models, candidates, strict=True) if not fit.converged]
    table = table.assign(converged=~table["model"].isin(unconverged))
    selected, warning = fits.select_model(subset), ""
    if not unconverged:
        section.findings.append(format_sentence(text, context))
    if unconverged:
        warning = f" Do not report this comparison: {join_words(unconverged)} did not converge."
        text = f"the results are those of {selected}, and the comparison cannot show whether it is"
        section.cautions.append(
            format_sentence(f"{text} the best model, as a fit did not converge", context)
        )
    elif selected != best["model"]:
        text = (
            f"the results are those of {selected}, as the study file asks, and not the best model's"
        )
        section.cautions.append(format_sentence(text, context))
    elif not is_decisive:
        text = f"the results are those of {selected}, which is not clearly better than "
        section.cautions.append(format_sentence(text + second["model"], context))
    section.notes += [
        format_sentence(f"the criterion {text[:-1]}", context)
        for text in result.notices
        if "reliable" in text
    ]
    caption = f"Each model's {label}{format_context(context)}, above the best model's."
    section.add_figure(
        join_stem("comparison", subset), f"{caption} Lower is better.{warning}", result.plot
    )
    displayed = table.rename(columns={"difference_se_people": "SE over participants"})
    columns = ["criterion", "group", "model", "value", "difference", "SE over participants"]
    section.add_table(
        join_stem("comparison", subset),
        f"Model comparison{format_context(context)}, on the deviance scale.{warning}",
        table,
        displayed.filter([*columns, *["converged"] * bool(unconverged)]),
    )
    section.add_file(
        join_stem("selection", subset), result.selection.assign(converged=not unconverged)
    )


def _add_estimates(study: Study, fits: Fits, subset: str, section: Section) -> None:
    fit, context = fits.fit_selected(subset), fits.describe_subset(subset)
    name = f"{fit.settings['model']}{format_context(context)}"
    warn_if_unconverged(section, fit, context)
    section.cautions += [f"For {name}: {text}" for text in fit.notices]
    population, effect_table = truth.add_true_values(study, fit)
    # A parameter with factors is shown at each of their levels.
    names = [
        f"{name}[{level}]" if level else name
        for name, design in fit.plan.designs.items()
        for level in design.reference_grid or [""]
    ]
    typical = population[population["name"].isin(names)].rename(columns={"name": "parameter"})
    caveat = "" if fit.converged else " The fit did not converge."
    section.add_figure(
        join_stem("parameters", subset),
        f"The posterior of the typical (median) person's parameters under {name}.{caveat}",
        fit.plot,
    )
    columns = ["parameter", "group", "mean", "hdi_low", "hdi_high", "truth", "ess_bulk", "r_hat"]
    section.add_table(
        join_stem("population", subset),
        f"The typical person's parameters under {name}, in natural units. The file also has rows "
        f"on the link scale: means (mu), effects (b) and SDs (sigma).{caveat}",
        population,
        typical.filter(columns),
    )
    participants = fit.participants.join(truth.get_true_parameters(study, fit).add_suffix("_truth"))
    section.add_file(join_stem("participants", subset), participants.reset_index())
    caption = f"The correlation of a parameter between levels, under {name}.{caveat}"
    section.add_table(join_stem("reliability", subset), caption, fit.reliability)
    if len(effect_table):
        effect_table = effects.add_levels(fit, effect_table)
        if fit.converged:
            effect_table = perseveration.add_refit_effects(fits, subset, effect_table)
        _add_effects(study, fits, subset, effect_table, caveat, section)
    elif fit.converged:
        focus = fits.get_focus_parameters(subset)
        overall = population.rename(columns={"name": "parameter"})
        phrases = join_words(
            f"{describe_parameter(fit.plan.model, row['parameter'])} was "
            f"{format_number(row['mean'])} (95% HDI "
            f"{format_range(row['hdi_low'], row['hdi_high'])}{format_truth(row)})"
            for row in overall.to_dict("records")
            if row["parameter"] in (focus or fit.plan.model.declared)
        )
        section.findings.append(format_sentence(f"for the typical person {phrases}", context))
    if fit.converged:
        perseveration.add_asymmetry_findings(fits, subset, section)
    if isinstance(predictors := fit.settings["adjust"], str):
        text = (
            f"the model {fit.settings['model']} lacks the parameters of a formula, so it was "
            f"adjusted for {predictors} without a test of that formula"
        )
        section.cautions.append(format_sentence(text, context))


def _add_effects(
    study: Study, fits: Fits, subset: str, table: pd.DataFrame, caveat: str, section: Section
) -> None:
    fit, context = fits.fit_selected(subset), fits.describe_subset(subset)
    name = f"{fit.settings['model']}{format_context(context)}"
    if fit.converged:
        effects.add_findings(study, fit, table, fits.get_focus_parameters(subset), context, section)
    section.add_figure(
        join_stem("effects", subset),
        f"The posterior of each effect under {name}. The bar is its 95% HDI.{caveat}",
        partial(figures.plot_effects, fit, table),
    )
    link_columns = {"mean": "link_mean", "hdi_low": "link_low", "hdi_high": "link_high"}
    columns = ["parameter", "term", "contrast", "group", "natural", "natural_low", "natural_high"]
    columns += ["truth", *link_columns, "bayes_factor", "bf_is_bound", "evidence"]
    caption = (
        f"Effects under {name}. A natural difference is the typical person's, at the reference "
        "level of any other factor; an interaction has none. In the file, mean, sd, hdi_low and "
        "hdi_high are on the link scale, and the columns named natural are in natural units."
    )
    if "truth" in table:
        caption += " The truth is in natural units, or for an interaction on the link scale."
    if "bayes_factor" in table:
        caption += " A Bayes factor above 1 favours an effect."
    displayed = table.filter(columns).rename(columns=link_columns)
    section.add_table(join_stem("effects", subset), caption + caveat, table, displayed)


def _add_methods(fits: Fits, section: Section) -> None:
    selected = {subset: fits.fit_selected(subset) for subset in fits.subsets}
    first, settings = next(iter(selected.values())), fits.settings
    models = join_words(
        name + f" ({model.summary.rstrip('.')})" * bool(model.summary)
        for name, model in fits.models.items()
    )
    cited = {key for name in settings.names for key in _CITATIONS.get(name.casefold(), ())}
    citation = f", after earlier work {section.cite(*sorted(cited))}" if cited else ""
    has_stages, has_outcomes = len(first.trials.kind.choices) > 1, bool(first.trials.kind.outcome)
    split_note = f" Each {settings.each} was fitted apart." * bool(settings.each)
    section.methods.append(
        ("The models were " if len(fits.models) > 1 else "The model was ")
        + f"{models}{citation}.{split_note} "
        + f"Outcomes were divided by {first.settings['outcome_scale']:g}. " * has_outcomes
        + "Missed trials added no likelihood"
        + " and no learning" * has_outcomes
        + ", though a first choice counted if only the second was missed" * has_stages
        + ". On the link scale, people's parameters were normal around "
        + _describe_population(first)
    )
    for subset, fit in selected.items():
        section.methods.append(_describe_priors(fit, fits.describe_subset(subset)))
    section.methods.append(_describe_estimator(list(selected.values()), section))
    if len(fits.models) > 1:
        criterion = fits.criteria[0]
        unit = "new trials of the same people" if criterion in ("waic", "loo") else "new people"
        label = _format_criterion(criterion)
        label += f" {section.cite('loo')}" if criterion != "ibic" else ""
        section.methods.append(f"Models were compared by {label}, which is about {unit}.")
    if factors := [fit.effects for fit in selected.values() if "bayes_factor" in fit.effects]:
        priors = join_words(pd.concat(factors)["prior"].unique(), "or")
        section.methods.append(
            f"Bayes factors test each effect against none, with the prior {priors}. A standardised "
            "effect is the link-scale one divided by the root mean square of the groups' "
            "SDs or, within people, by the SD of their differences. They are Savage-Dickey ratios "
            f"{section.cite('savage_dickey')}, with umbrella sampling where 0 lies in the "
            "posterior's tail, and are called positive above 3, strong above 20 and very strong "
            f"above 150, either way {section.cite('kass')}."
        )
    if effect_count := sum(len(fit.effects) for fit in selected.values()):
        section.methods.append(
            f"Intervals are 95% highest-density intervals (HDIs), with no correction for the "
            f"{format_count(effect_count, 'effect')} tested."
        )


def _describe_population(fit: Fit) -> str:
    settings = fit.settings
    text = (
        "each group's own means, with its own SDs" if settings["by"] else "the population's means"
    )
    scope = ""
    if settings["formula"]:
        scope = (
            " Each predictor adjusted every free parameter, and only the effects that the formula "
            "names were tested."
            if settings.get("adjust")
            else " Each predictor adjusted only the parameters that its formula names."
        )
        text = (
            f"means that followed {join_words(settings['formula'])}, with numeric covariates "
            "standardised, and with an SD for each level of a between-person factor"
        )
    if isinstance(settings["adjust"], str):
        scope += f" Every free parameter was adjusted for {settings['adjust']}."
    correlated = "correlated" if settings["correlated"] else "independent"
    return f"{text}.{scope} Different parameters were {correlated} across people."


def _describe_priors(fit: Fit, context: str) -> str:
    settings, by_prior = fit.settings, dict[str, list[str]]()
    for name, prior in settings["population_priors"].items():
        by_prior.setdefault(prior, []).append(name.partition("[")[0])
    links = pd.Series(settings["links"])
    link_list = join_words(
        f"{link} for {', '.join(rows.index)}" for link, rows in links.groupby(links)
    )
    priors = join_words(
        f"{p} for {', '.join(dict.fromkeys(names))}" for p, names in by_prior.items()
    )
    constraints = "".join(f" It held {name} at {x:g}." for name, x in settings["fixed"].items())
    if "start" in settings["links"]:
        constraints += " It estimated each person's starting value (start), without bounds."
    if "start" in fit.plan.model.splits:
        constraints += f" That differed by {join_words(fit.plan.model.splits['start'].factors)}."
    return (
        f"For {settings['model']}{format_context(context)}, the links were {link_list}. "
        f"The priors of its means (mu), SDs (sigma) and any effects (b) were {priors}.{constraints}"
    )


def _describe_estimator(selected: list[Fit], section: Section) -> str:
    settings = selected[0].settings
    if settings["method"] == "em":
        return "The fits were by empirical-Bayes expectation-maximisation."
    if settings["method"] == "vi":
        return "The fits were by variational Bayes, checked and corrected by importance sampling."
    rows = pd.concat(
        fit.population[fit.population["name"].isin(fit.plan.names)] for fit in selected
    )
    return (
        f"The posterior was sampled by Hamiltonian Monte Carlo within Gibbs, in "
        f"{format_count(settings['chains'], 'chain')}, aiming for an R-hat of at most "
        f"{MAX_R_HAT} and a bulk ESS of at least {MIN_ESS} in every population value "
        f"{section.cite('r_hat')}. In the reported fits the worst were "
        f"{rows['r_hat'].max():.3f} and {rows['ess_bulk'].min():,.0f}."
    )
