"""Prints the summary of a fit."""

from collections.abc import Mapping
from typing import Any

import trialwise as tw
from trialwise.cli import output
from trialwise.cli.terminal import print_table, sanitize_text


def print_summary(result: "tw.Fit") -> None:
    from trialwise.inference.fit_data import HIERARCHICAL_METHODS

    print(sanitize_text(result.format_heading()))
    method = result.settings["method"]
    if method in HIERARCHICAL_METHODS:
        _print_population(result)
    elif method == "pooled":
        output.print_dataframe(result.population)
    else:
        quartiles = result.participants[list(result.plan.model.parameters)].quantile(
            [0.5, 0.25, 0.75]
        )
        output.print_dataframe(
            quartiles.set_axis(["median", "25%", "75%"]).T.reset_index(names="parameter")
        )
    if len(result.effects):
        _print_effects(result.effects.to_dict("records"))
    if len(result.reliability):
        print("\nTest-retest reliability")
        columns = ["parameter", "group", "first", "second", "mean", "hdi_low", "hdi_high", "people"]
        output.print_dataframe(result.reliability.filter(columns).round(2))
    if {"alpha_pos", "alpha_neg"} <= result.settings["links"].keys():
        cause = "Perseveration" + " or a wrong start" * ("start" not in result.settings["links"])
        print(f"\n{cause} can invent an asymmetry between alpha_pos and alpha_neg,")
        print("or an effect on either.")
        if result.settings["built_in"] and result.settings["model"] == "rl2":
            print("rl2 has no perseveration: claim neither unless --model rl4 shows it too.")
        if method in ("mcmc", "vi"):
            print("`trialwise robustness` checks this fit's asymmetry.")
    print()


def _format_number(value: float, format_spec: str) -> str:
    return format(value, format_spec) if value == value else ""


def _format_interval(low: float, high: float, format_spec: str = ".3f") -> str:
    return f"[{low:{format_spec}}, {high:{format_spec}}]" if low == low else ""


def _print_population(result: "tw.Fit") -> None:
    population, row_names = result.population, result.population["name"]
    population = population[
        ~row_names.str.startswith("b_") & ~row_names.str.match(r"cor_(\w+)\[.*\]_\1\[")
    ]
    groups = population.groupby("group") if "group" in population else [(None, population)]
    for group, table in groups:
        print()
        if group is not None:
            print(sanitize_text(f"{group!s} (n = {(result.participants['group'] == group).sum()})"))
        rows = [
            [
                row["name"],
                f"{row['mean']:.3f}",
                _format_interval(row["hdi_low"], row["hdi_high"]),
                _format_number(row["ess_bulk"], ".0f"),
                _format_number(row["r_hat"], ".3f"),
            ]
            for row in table.to_dict("records")
        ]
        print_table([["", "mean", "95% HDI", "ESS", "R-hat"], *rows], right_align_from=1)
    print("\nA parameter's own row is the typical (median) person, in natural units.")
    if any(design.reference_grid for design in result.plan.designs.values()):
        print("Where rows for levels follow it, it is their average on the link scale.")
    print("mu and sigma are the population's mean and SD on the link scale.")


def _format_bayes_factor(row: Mapping[Any, Any]) -> str:
    if not (value := row.get("bayes_factor", 0)) > 0:
        return ""
    text = f"{value:,.0f}" if value >= 100 else f"{value:.2g}" if value < 10 else f"{value:.0f}"
    return f"> {text}" if row["bf_is_bound"] else f"{text} ({row['bf_error']:.0%})"


def _print_effects(effects: list[dict[Any, Any]]) -> None:
    rows = [
        ["effect on", "of", "", "link", "95% HDI", "natural", "95% HDI", "BF (error)", "evidence"]
    ]
    for row in effects:
        rows.append(
            [
                row["parameter"],
                row["term"] + (f" in {row['group']}" if row.get("group") else ""),
                row["contrast"],
                f"{row['mean']:.2f}",
                _format_interval(row["hdi_low"], row["hdi_high"], ".2f"),
                _format_number(row["natural"], ".3f"),
                _format_interval(row["natural_low"], row["natural_high"]),
                _format_bayes_factor(row),
                row.get("evidence", ""),
            ]
        )
    print()
    if "bayes_factor" not in effects[0]:
        print_table(row[:-2] for row in rows)
        return
    print_table(rows)
    priors = " or ".join(dict.fromkeys(row["prior"] for row in effects))
    print(f"\nBF is for an effect from {priors}, against none.")
    print("effects.csv also gives it for a prior half and twice as wide.")
