from tests.support.flash import flash_attn, on_the_cpu  # noqa: F401
from tests.support.serving import gpu_server, invariant_server, kernel_server, server  # noqa: F401
