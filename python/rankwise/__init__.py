"""The `torch.distributed` backend "rankwise".

Installing the package is enough for `init_process_group("rankwise")`. Import it only to catch its
errors, or to pass options.
"""

# This runs within every `import torch`, so it loads neither PyTorch nor the native module.
from rankwise._error import Error
from rankwise._options import Options

__all__ = ["Error", "Options"]
