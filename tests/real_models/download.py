"""The large checkpoints. Run as a module, it downloads them ahead of the tests."""

from huggingface_hub import snapshot_download

SMOLLM3 = "HuggingFaceTB/SmolLM3-3B"
GRANITE = "ibm-granite/granite-3.3-2b-instruct"
GRANITE_MOE = "ibm-granite/granite-3.1-1b-a400m-instruct"
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def download(name):
    """Beforehand, so that the time allowed for a server to start need not cover it."""
    snapshot_download(name, allow_patterns=["*.json", "*.jinja", "*.safetensors"])


if __name__ == "__main__":
    download(SMOLLM3)
    download(GRANITE)
    download(GRANITE_MOE)
    download(SMOLVLM)
