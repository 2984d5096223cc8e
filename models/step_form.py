"""The weights as the step reads them. The params tree is their public form, and never follows this one."""

import jax

from pagejax.models.causal_lm import CausalLM, Params
from pagejax.models.source import BoundModel

StepWeights = list[jax.Array]
"""Flat, because flattening a tree in every step would slow its dispatch."""


class StepForm:
    """The map between a bound model's params and its step's weights."""

    def __init__(self, model: BoundModel) -> None:
        self._model = model
        self._structure = jax.tree.structure(model.abstract_params)
        self.abstract: list[jax.ShapeDtypeStruct] = jax.tree.leaves(model.abstract_params)

    def from_params(self, params: Params) -> StepWeights:
        """`params` has the dtypes and shardings of the model's `abstract_params`."""
        return jax.tree.leaves(params)

    def to_params(self, weights: StepWeights) -> Params:
        params: Params = jax.tree.unflatten(self._structure, weights)
        return params

    def module(self, weights: StepWeights) -> CausalLM:
        """The module over these arrays or tracers."""
        return self._model.module(self.to_params(weights))
