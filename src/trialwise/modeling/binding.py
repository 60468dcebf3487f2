"""Binds a model to a table of trials: traces its rule, and compiles kernels with their inputs."""

from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from trialwise.compiler.graph import Expr
from trialwise.compiler.instructions import DOUBLE, Precision
from trialwise.compiler.jit import get_host_cpu, load_kernel
from trialwise.compiler.kernel import Kernel
from trialwise.compiler.layout import build_simd_layout
from trialwise.compiler.likelihood import build_likelihood_program
from trialwise.compiler.program import Program
from trialwise.core.arrays import Floats, Ints
from trialwise.core.errors import TrialwiseError
from trialwise.data.conversion import convert_trials
from trialwise.data.task_spec import Task
from trialwise.data.trials import Trials
from trialwise.modeling import input_values
from trialwise.modeling.inputs import CellInput, Input, RandomInput
from trialwise.modeling.model import Model
from trialwise.modeling.recorder import Mode, TraceConfig
from trialwise.modeling.splits import is_constant_within
from trialwise.modeling.state import SessionScopeRequired
from trialwise.modeling.suitability import require_learnable
from trialwise.modeling.tracing import trace_rule


class BoundModel:
    """A rule traced for these trials. Its parameters are on the link scale if `linked`."""

    def __init__(
        self,
        model: Model,
        trials: Trials,
        *,
        linked: bool,
        mode: Mode = "replay",
        task: Task | None = None,
    ) -> None:
        self.trials = trials = convert_trials(trials, model.kind, model.name)
        config = TraceConfig(
            trials.kind, trials.options, trials.constants, trials.outcome_scale, mode, task
        )
        while True:
            try:
                self.trace = trace_rule(model, config, linked=linked)
                break
            except SessionScopeRequired as required:
                pair_count = int(input_values.get_pair_indices(trials).max()) + 1
                config = replace(config, pair_count=pair_count)
                if required.args == ("stimulus",):
                    stimulus_count = int(input_values.get_stimulus_indices(trials).max()) + 1
                    config = replace(config, stimulus_count=stimulus_count)
        if trials.kind.outcome:
            require_learnable(trials, model.name, by_stimulus=config.stimulus_count > 0)
        self.get_sequence_ids = (
            input_values.get_session_ids if config.pair_count else Trials.get_sequence_ids
        )
        self.sequence_ids = self.get_sequence_ids(trials)
        self._cells = {
            name: model.splits[name].get_cell_indices(trials) for name in self.trace.split_values
        }
        self._loop_invariants = []
        for name, value in self.trace.split_values.items():
            if is_constant_within(self._cells[name], self.sequence_ids):
                self._loop_invariants.append(value)
            elif value in self.trace.initial_dependencies:
                raise TrialwiseError(
                    f"{name} sets where learning starts, so it cannot change in mid-sequence."
                )

    def compile_likelihood(self, precision: Precision, *, gradient: bool) -> Kernel:
        trace = self.trace
        is_scored = np.bincount(self.sequence_ids, self.trials.count_scored_responses()) > 0
        program = build_likelihood_program(
            trace.log_densities,
            trace.parameters,
            trace.loop_state,
            gradient=gradient,
            loop_invariants=self._loop_invariants,
        )
        return self._compile(program, precision, np.flatnonzero(is_scored[self.sequence_ids]), {})

    def compile_trial_outputs(
        self, outputs: Iterable[Expr], rng: np.random.Generator | None = None
    ) -> Kernel:
        """`rng` fills the random inputs of a trace that draws responses."""
        trace, row_count = self.trace, len(self.trials)
        draws: dict[Input, Floats] = {
            key: rng.random(row_count)
            if key.family == "uniform"
            else rng.standard_normal(row_count)
            for key in trace.inputs
            if isinstance(key, RandomInput) and rng is not None
        }
        program = Program(trace.parameters, trace.loop_state, trial_outputs=list(outputs))
        return self._compile(program, DOUBLE, np.arange(row_count), draws)

    def _compile(
        self, program: Program, precision: Precision, rows: Ints, draws: Mapping[Input, Floats]
    ) -> Kernel:
        def get_values(key: Input) -> tuple[Floats, float]:
            if isinstance(key, RandomInput):
                return draws[key], 0.5
            if isinstance(key, CellInput):
                return np.maximum(self._cells[key.parameter], 0.0), 0
            return input_values.get_input_values(trials, key)

        trials, id_order = self.trials, self.trials.participants.index.argsort()
        layout = build_simd_layout(
            rows,
            self.sequence_ids[rows],
            trials.participant_index[rows],
            id_order,
            get_host_cpu().lane_count,
        )
        data = layout.pack([get_values(e.payload.key) for e in program.inputs], precision.dtype)
        output_count = len(program.sums or program.trial_outputs)
        return Kernel(load_kernel(program, precision), layout, data, output_count)
