"""The Hopper family for latent caches. Its kernel is that of wide heads, with one ring for both K and V."""

from tunekit.kernels.cuda.sm90.wide.family import CudaSm90Wide
from tunekit.kernels.family import Config
from tunekit.paths import SEARCH_SPACES
from tunekit.problem import Problem, Spec


class CudaSm90Latent(CudaSm90Wide):
    name = "cuda_sm90_latent"
    space = SEARCH_SPACES / "cuda_sm90_latent.yaml"
    features = CudaSm90Wide.features - {"padded"} | {"latent", "batch_invariant"}
    required_features = frozenset({"paged", "latent"})
    head_dims = ((576, 512), (320, 256))

    def pinned(self, spec: Spec) -> Config:
        return {"rescale": "lazy"} if spec.batch_invariant else {}

    def suits(self, problem: Problem) -> bool:
        return True


FAMILY = CudaSm90Latent()
