"""The Hopper family for latent caches. Its kernel is that of wide heads, with one ring for both K and V."""

from tunekit.kernels.cuda.sm90.paged.work import has_large_boxes
from tunekit.kernels.cuda.sm90.wide.family import CudaSm90Wide
from tunekit.kernels.cuda.sm90.wide.launch import FIXED
from tunekit.kernels.family import Config
from tunekit.kernels.target import Target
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

    def default(self, problem: Problem, target: Target) -> Config:
        """The slower its pages load, the sooner a block must give up its buffers."""
        assert problem.page
        config = super().default(problem, target)
        if config["block_m"] == 64 or problem.v_dim == 256:
            return {**config, "block_m": 64, "held_panels": 2}
        held_panels = 4 if problem.page % 64 == 0 else 3 if has_large_boxes(problem.page, FIXED) else 2
        return {**config, "held_panels": held_panels}


FAMILY = CudaSm90Latent()
