"""Whitened coordinates, in which a participant's conditional posterior is near standard normal."""

from trialwise.core.arrays import Floats
from trialwise.inference.mcmc.covariance import update_covariance
from trialwise.inference.mcmc.jit import jit_inline
from trialwise.inference.mcmc.simd import as_vectors, reduce_sum, vector_sqrt
from trialwise.inference.mcmc.state import ConditionalNormal, Point, Scratch, Target, Tuning


@jit_inline
def evaluate_likelihood(target: Target, point: Point) -> None:
    theta, likelihood = point.theta.ctypes.data, point.likelihood.ctypes.data
    target.kernel(
        theta,
        likelihood,
        target.trials_address,
        target.starts_address,
        target.spans_address,
        target.block_count,
    )


@jit_inline
def copy(source: Floats, out: Floats) -> None:
    vectors, copied = as_vectors(source), as_vectors(out)
    for a in range(len(vectors)):
        for i in range(vectors.shape[1]):
            copied[a, i] = vectors[a, i]


@jit_inline
def copy_vector(source: Floats, out: Floats) -> None:
    for a in range(len(source)):
        out[a] = source[a]


@jit_inline
def copy_participants(source: Floats, out: Floats, participant_count: int) -> None:
    """Copy between arrays with and without padding lanes."""
    for d in range(len(source)):
        copy_vector(source[d, :participant_count], out[d])


@jit_inline
def clear(rows: Floats) -> None:
    out = as_vectors(rows)
    for a in range(len(out)):
        for i in range(out.shape[1]):
            out[a, i] = 0.0


@jit_inline
def dot(weights: Floats, values: Floats) -> float:
    """A weighted sum over participants."""
    left, right, total = as_vectors(weights), as_vectors(values), 0.0
    for i in range(len(left)):
        total += left[i] * right[i]
    return reduce_sum(total)


@jit_inline
def compute_prior_means(target: Target, population: Floats, prior_mean: Floats) -> None:
    clear(prior_mean)
    loadings, out = as_vectors(target.loadings), as_vectors(prior_mean)
    for t in range(len(target.terms)):
        d, coefficient = target.terms[t, 0], population[target.terms[t, 1]]
        for i in range(out.shape[1]):
            out[d, i] += coefficient * loadings[t, i]


@jit_inline
def update_conditional(
    target: Target, tuning: Tuning, population: Floats, scratch: Scratch
) -> None:
    """Combine each participant's approximate likelihood with the population prior."""
    conditional = scratch.conditional
    compute_prior_means(target, population, conditional.prior_mean)
    update_covariance(target, population, scratch.covariance, conditional.precision)
    root, precision, curvature = (
        as_vectors(conditional.root),
        as_vectors(conditional.precision),
        as_vectors(tuning.curvature),
    )
    centre, prior_mean = as_vectors(conditional.centre), as_vectors(conditional.prior_mean)
    copy(tuning.information, conditional.centre)
    for k in range(len(target.nonzero_entries)):
        d, e = target.nonzero_entries[k, 0], target.nonzero_entries[k, 1]
        for i in range(centre.shape[1]):
            centre[d, i] += precision[d, e, i] * prior_mean[e, i]
    for d in range(len(root)):
        # Row d of the Cholesky factor goes in the upper triangle, then row d of its inverse below.
        for i in range(centre.shape[1]):
            pivot = curvature[d, d, i] + precision[d, d, i]
            for a in range(d):
                total = 0.0
                for b in range(a + 1):
                    total += root[a, b, i] * (curvature[d, b, i] + precision[d, b, i])
                root[a, d, i] = total
                pivot -= total * total
            root[d, d, i] = 1 / vector_sqrt(pivot)
        for i in range(centre.shape[1]):
            for b in range(d):
                total = 0.0
                for a in range(b, d):
                    total -= root[a, d, i] * root[a, b, i]
                root[d, b, i] = total * root[d, d, i]
    whiten(conditional.root, conditional.centre, scratch.buffer)
    unwhiten(conditional.root, scratch.buffer, conditional.centre)


@jit_inline
def whiten(root: Floats, gradient: Floats, out: Floats) -> None:
    """out = root @ gradient"""
    matrix, vector, product = as_vectors(root), as_vectors(gradient), as_vectors(out)
    for a in range(len(matrix)):
        for i in range(vector.shape[1]):
            total = 0.0
            for b in range(a + 1):
                total += matrix[a, b, i] * vector[b, i]
            product[a, i] = total


@jit_inline
def unwhiten(root: Floats, noncentered: Floats, out: Floats) -> None:
    """out = root.T @ noncentered"""
    matrix, vector, product = as_vectors(root), as_vectors(noncentered), as_vectors(out)
    for b in range(len(matrix)):
        for i in range(vector.shape[1]):
            total = 0.0
            for a in range(b, len(matrix)):
                total += matrix[a, b, i] * vector[a, i]
            product[b, i] = total


@jit_inline
def transform_to_noncentered(conditional: ConditionalNormal, theta: Floats, out: Floats) -> None:
    """Solve theta = centre + root.T @ out."""
    root, centre, position, noncentered = (
        as_vectors(conditional.root),
        as_vectors(conditional.centre),
        as_vectors(theta),
        as_vectors(out),
    )
    for a in range(len(root) - 1, -1, -1):
        for i in range(position.shape[1]):
            residual = position[a, i] - centre[a, i]
            for b in range(a + 1, len(root)):
                residual -= root[b, a, i] * noncentered[b, i]
            noncentered[a, i] = residual / root[a, a, i]


@jit_inline
def add_prior_gradient(
    target: Target, conditional: ConditionalNormal, theta: Floats, out: Floats
) -> None:
    """Add the gradient of the population's log density."""
    precision, prior_mean = as_vectors(conditional.precision), as_vectors(conditional.prior_mean)
    position, gradient = as_vectors(theta), as_vectors(out)
    for k in range(len(target.nonzero_entries)):
        d, e = target.nonzero_entries[k, 0], target.nonzero_entries[k, 1]
        for i in range(position.shape[1]):
            gradient[d, i] -= precision[d, e, i] * (position[e, i] - prior_mean[e, i])


@jit_inline
def compute_whitened_gradient(target: Target, point: Point, scratch: Scratch) -> None:
    """The gradient of each participant's conditional log density, in whitened coordinates."""
    copy(point.likelihood[1:], scratch.buffer)
    add_prior_gradient(target, scratch.conditional, point.theta, scratch.buffer)
    whiten(scratch.conditional.root, scratch.buffer, scratch.whitened)


@jit_inline
def add_log_prior(
    target: Target, conditional: ConditionalNormal, theta: Floats, sign: float, out: Floats
) -> None:
    """Add `sign` times the population's unnormalised log density at each participant."""
    precision, prior_mean = as_vectors(conditional.precision), as_vectors(conditional.prior_mean)
    position, density = as_vectors(theta), as_vectors(out)
    for k in range(len(target.nonzero_entries)):
        d, e = target.nonzero_entries[k, 0], target.nonzero_entries[k, 1]
        for i in range(len(density)):
            product = (position[d, i] - prior_mean[d, i]) * (position[e, i] - prior_mean[e, i])
            density[i] -= 0.5 * sign * precision[d, e, i] * product


@jit_inline
def add_log_density(
    target: Target, conditional: ConditionalNormal, point: Point, sign: float, out: Floats
) -> None:
    """Add `sign` times each participant's unnormalised conditional log density."""
    likelihood, density = as_vectors(point.likelihood), as_vectors(out)
    for i in range(len(density)):
        density[i] += sign * likelihood[0, i]
    add_log_prior(target, conditional, point.theta, sign, out)
