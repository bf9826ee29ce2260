"""A feed-forward layer of many experts, of which each token uses a few."""

import dataclasses
from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec

from predictor.backends.base import Array, Backend, Batch
from predictor.backends.routing import routed_sum
from predictor.layers.mlp import ACTIVATIONS
from predictor.layers.module import CHIPS, Module, Parameter, Split


@dataclasses.dataclass(frozen=True)
class SparseMoE(Module):
    """Stored as a router called `gate`, and a gated MLP called `experts.N` for each expert.

    The experts' matrices are held one below the other, and each chip has whole experts.
    """

    hidden_size: int
    intermediate_size: int
    num_experts: int
    experts_per_token: int
    activation: str
    normalizes: bool
    """Whether the weights of a token's experts are scaled to a sum of 1."""

    def own_parameters(self) -> dict[str, Parameter]:
        def stacked(names: list[str], rows: int, columns: int) -> Parameter:
            sources = {
                f"experts.{number}.{name}.weight": (rows, columns)
                for number in range(self.num_experts)
                for name in names
            }
            shape, split = (len(sources) * rows, columns), Split(0, self.num_experts)
            whole = Parameter(shape, is_matrix=True, is_sliced=True, split=split)
            return whole.made_of(sources, _concatenated)

        inner, outer = self.intermediate_size, self.hidden_size
        return {
            # It stays in float32, since a rounded router would choose other experts.
            "gate.weight": Parameter((self.num_experts, outer)),
            "experts.gate_up_proj": stacked(["gate_proj", "up_proj"], inner, outer),
            "experts.down_proj": stacked(["down_proj"], outer, inner),
        }

    def precompute(self, backend: Backend, batch: Batch) -> Array:
        """Which tokens are not padding, for which no expert should be read."""
        return batch.positions >= 0

    def __call__(self, x: Array) -> Array:
        context, arguments = self.context, (self.weights, self.context.precomputed[self], x)
        if context.chips == 1:
            return self._mix(0, *arguments)

        def on_a_chip(*share: Array) -> Array:
            return jax.lax.psum(self._mix(jax.lax.axis_index(CHIPS), *share), CHIPS)

        # Every chip routes all the tokens, which costs less than to tell each other.
        whole = PartitionSpec()
        specs = dict.fromkeys(self.weights, PartitionSpec(CHIPS)) | {"gate.weight": whole}
        return jax.shard_map(
            on_a_chip,
            mesh=context.mesh,
            in_specs=(specs, whole, whole),
            out_specs=whole,
            check_vma=False,
        )(*arguments)

    def _route(self, router: Array, x: Array) -> tuple[Array, Array]:
        """Whether each token uses each expert, and with what weight. Both are [expert, token]."""
        gates = jax.nn.softmax(jnp.dot(router, x, precision=jax.lax.Precision.HIGHEST), 0)
        best, numbers = jax.lax.top_k(gates.T, self.experts_per_token)
        chosen = (numbers == jnp.arange(self.num_experts)[:, None, None]).any(-1)
        return chosen, gates / best.sum(-1) if self.normalizes else gates

    def _mix(self, chip: Array, weights: Mapping[str, Array], is_real: Array, x: Array) -> Array:
        """What the experts of one chip add."""
        backend, chips = self.context.backend, self.context.chips
        chosen, gates = self._route(weights["gate.weight"], x := backend.materialize(x))
        # The experts of zeros that make the chips' shares equal are never chosen.
        padding = (0, -self.num_experts % chips), (0, 0)
        chosen, gates = (
            jnp.pad(each, padding).reshape(chips, -1, x.shape[1])[chip]
            for each in (chosen & is_real, gates)
        )

        def expert(number: Array, tokens: Array) -> Array:
            def product(name: str, x: Array) -> Array:
                rows = len(weights[name]) // len(chosen)
                matrix, scales = jax.tree.map(
                    lambda whole: jax.lax.dynamic_slice_in_dim(whole, number * rows, rows),
                    (weights[name], weights.get(f"{name}_scale")),
                )
                return backend.matmul(matrix, scales, x)

            gate, up = jnp.split(product("experts.gate_up_proj", tokens), 2)
            return product("experts.down_proj", ACTIVATIONS[self.activation](gate) * up)

        usual_load = x.shape[1] * self.experts_per_token / self.num_experts
        return routed_sum(backend, expert, x, chosen, gates, usual_load)


def _concatenated(*matrices: np.ndarray) -> np.ndarray:
    return np.concatenate(matrices)
