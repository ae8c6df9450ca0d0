"""The plug-in for vLLM. Every vLLM process calls `register`, so nothing heavy is imported until it is asked for."""

from typing import Any

NAME = "TUNEKIT"
RELEASE = (0, 36)  # vLLM's interface for backends changes from one release to the next


def register() -> None:
    """The entry point in the group `vllm.general_plugins`. Any other release of vLLM is left as it is."""
    import vllm
    from vllm.logger import init_logger

    if vllm.__version_tuple__[:2] != RELEASE:
        init_logger("vllm.plugins").info("The attention backend %s needs vLLM %d.%d.", NAME, *RELEASE)
        return

    from vllm.v1.attention.backends.mla.prefill.registry import MLAPrefillBackendEnum, register_mla_prefill_backend
    from vllm.v1.attention.backends.registry import AttentionBackendEnum, register_backend

    if NAME not in AttentionBackendEnum.__members__:
        register_backend(NAME, f"{__name__}.BackendOfTheModel")
    if NAME not in MLAPrefillBackendEnum.__members__:
        register_mla_prefill_backend(NAME, f"{__name__}.latent.LatentPrefill")


def __getattr__(name: str) -> Any:
    """vLLM has one class for a name, and a class is either for latent attention or not. This lets one name do both."""
    if name != "BackendOfTheModel":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    from vllm.config import get_current_vllm_config_or_none

    config = get_current_vllm_config_or_none()
    if config is not None and config.model_config is not None and config.model_config.use_mla:
        from tunekit.integrations.vllm.latent import LatentBackend

        return LatentBackend
    from tunekit.integrations.vllm.backend import Backend

    return Backend
