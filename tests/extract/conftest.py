import pytest
import timm
import torch
from safetensors.torch import save_file


@pytest.fixture(scope="session")
def random_timm(tmp_path_factory):
    """Makes a timm network with seeded weights, and its safetensors file."""

    def make(name):
        torch.manual_seed(0)
        network = timm.create_model(name).eval().requires_grad_(False)
        for layer in network.modules():
            if isinstance(layer, torch.nn.BatchNorm2d):
                # Fresh BatchNorm is the identity or zero, and would hide a wrong folding.
                layer.weight.uniform_(0.5, 1)
                layer.bias.normal_(0, 0.1)
                layer.running_mean.normal_(0, 0.1)
                layer.running_var.uniform_(0.8, 1.5)
        path = tmp_path_factory.mktemp("weights") / "model.safetensors"
        save_file(network.state_dict(), path)
        network.reset_classifier(0)
        return network, path

    made = {}
    return lambda name: made.get(name) or made.setdefault(name, make(name))
