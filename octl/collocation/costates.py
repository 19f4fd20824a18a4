"""Costates from the multipliers of the dynamics."""

import numpy as np

from octl.collocation.mesh import Mesh
from octl.collocation.schemes import basis, fit
from octl.core.piecewise import Piecewise


def costate_curve(mesh: Mesh, nu: np.ndarray, pulls: np.ndarray, held: np.ndarray) -> Piecewise:
    """λ, where λ(t) is the gradient of the cost that is still to come.

    `nu`, (nodes − 1, states), are the multipliers. `pulls`, (points, states), are the gradients
    of the Lagrangian through each point's own functions. `held` marks the nodes at which a
    constraint on the states is active, where λ may jump.
    """
    pulls = np.where(np.isfinite(pulls), pulls, 0)
    # The gradient of one interval's equations with respect to its first and its last state.
    left, right = np.empty((2, len(mesh.degrees), nu.shape[1]))
    for table, k, nodes in mesh.groups:
        left[k] = -table.differences[:, 0] @ nu[nodes[:, :-1]]
        right[k] = table.differences[:, -1] @ nu[nodes[:, :-1]]
    if mesh.scheme == "shooting":
        return mesh.curve(np.vstack([left[:1] + pulls[:1], right]), at_nodes=True)
    last = right[-1:] - pulls[-1:]
    if mesh.scheme != "radau":
        values = np.zeros((len(mesh.nodes), nu.shape[1]))
        for table, k, nodes in mesh.groups:
            np.add.at(
                values, nodes, mesh.widths[k, None, None] * (table.slopes.T @ nu[nodes[:, :-1]])
            )
        values /= mesh.weights[:, None]
        values[0], values[-1] = left[0] + pulls[0], last[0]
        return mesh.curve(values, at_nodes=True)

    # The multipliers lie on polynomials that jump at the breaks. They are most accurate at the
    # mirror images of the points, so a curve through those and the next start gains a degree.
    following, pieces = np.vstack([left[1:], last]), []
    held = held[mesh.firsts[1:]]
    for table, k, nodes in mesh.groups:
        mirrored, degree = 1 - table.nodes[::-1], len(table.nodes) - 1
        values = basis(mirrored, degree) @ fit(table.nodes[1:]) @ nu[nodes[:, :-1]]
        values[:, -1] = np.where(held[k, None], values[:, -1], following[k])
        pieces.append((k, fit(mirrored) @ values))
    return mesh.join(pieces)
