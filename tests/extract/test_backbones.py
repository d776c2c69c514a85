import json
import subprocess
import sys
from dataclasses import asdict, replace

import huggingface_hub
import pytest
import torch
from safetensors.torch import load_file, save_file
from torch import nn

from featmem.errors import DamagedError, InputError, UsageError
from featmem.extract.backbones import restore_backbone
from featmem.recipe import PYTHON_MODULE, Recipe
from tests.extract.helpers import create, restored, small_cnn

IMAGES = torch.randn(2, 3, 64, 64, generator=torch.Generator().manual_seed(1))


@pytest.fixture(autouse=True)
def closed_network(monkeypatch):
    def refuse(*_arguments, **_options):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "get_hf_file_metadata", refuse)


def moments(values, dim):
    return [values.mean(dim), values.std(dim, correction=0)]


@pytest.mark.parametrize(("name", "values"), [("resnet18", 1920), ("resnet50", 7680)])
def test_resnet_stats_are_the_moments_of_timms_stages(random_timm, name, values):
    network, weights = random_timm(name)
    stages = network.forward_intermediates(IMAGES, indices=4, intermediates_only=True)
    expected = torch.cat([moment for maps in stages for moment in moments(maps, (2, 3))], 1)
    backbone = restored(name, weights)
    assert backbone.recipe.shape == (values,)
    torch.testing.assert_close(backbone.reference(IMAGES), expected, rtol=1e-4, atol=1e-4)


def test_transformer_stats_are_class_token_and_patch_moments(random_timm):
    network, weights = random_timm("vit_tiny_patch16_224")
    images = nn.functional.interpolate(IMAGES, 224)
    depths = network.get_intermediate_layers(
        images, [2, 5, 8, 11], return_prefix_tokens=True, norm=True
    )
    expected = torch.cat([v for tokens, cls in depths for v in (cls[:, 0], *moments(tokens, 1))], 1)
    backbone = restored("vit_tiny_patch16_224", weights, size=None)
    assert backbone.recipe.mean == (0.5, 0.5, 0.5)
    torch.testing.assert_close(backbone.reference(images), expected)


@pytest.mark.parametrize("name", ["resnet18", "test_efficientnet", "test_convnext"])
@pytest.mark.parametrize("tap", ["layer2", "layer4"])
def test_tail_finishes_the_network_and_is_a_fresh_copy(random_timm, name, tap):
    network, weights = random_timm(name)
    backbone = restored(name, weights, tap)
    maps, tail = backbone.reference(IMAGES), backbone.tail()
    torch.testing.assert_close(tail(maps), network(IMAGES), rtol=1e-4, atol=1e-4)
    for parameter in tail.parameters():
        assert parameter.requires_grad
        parameter.data.zero_()
    torch.testing.assert_close(backbone.tail()(maps), network(IMAGES), rtol=1e-4, atol=1e-4)


def test_recipe_ignores_spelling_classifier_and_file_layout(random_timm, tmp_path):
    _, weights = random_timm("resnet18")
    tensors = load_file(weights)
    resaved = {f"module.{k}": v for k, v in tensors.items() if "fc" not in k and "num_b" not in k}
    save_file(resaved, other := tmp_path / "other.safetensors", metadata={"site": "b"})
    recipe, _ = create("resnet18", weights)
    assert create("timm/resnet18.a1_in1k", other)[0] == create("ResNet18", other)[0] == recipe
    assert Recipe.from_json(json.loads(json.dumps(asdict(recipe)))) == recipe
    resaved["module.bn1.bias"][0] += 1e-3
    save_file(resaved, changed := tmp_path / "changed.safetensors")
    with pytest.raises(DamagedError, match="do not match its recipe"):
        restore_backbone(recipe, create("resnet18", changed)[1])


def test_a_transformers_vit_loads_from_a_folder(tmp_path):
    torch.manual_seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", 1e-12, True, norm_first=True).eval()
    patches, cls, positions = nn.Conv2d(3, 8, 32, 32), torch.randn(1, 1, 8), torch.randn(1, 5, 8)
    parts = {
        "embeddings.patch_embeddings.projection": patches,
        "layernorm": (norm := nn.LayerNorm(8, 1e-12)),
        "encoder.layer.0.layernorm_before": layer.norm1,
        "encoder.layer.0.layernorm_after": layer.norm2,
        "encoder.layer.0.attention.output.dense": layer.self_attn.out_proj,
        "encoder.layer.0.intermediate.dense": layer.linear1,
        "encoder.layer.0.output.dense": layer.linear2,
    }
    tensors = {f"{k}.{n}": v for k, part in parts.items() for n, v in part.state_dict().items()}
    tensors |= {"embeddings.cls_token": cls, "embeddings.position_embeddings": positions}
    for kind in ("weight", "bias"):
        thirds = getattr(layer.self_attn, f"in_proj_{kind}").detach().chunk(3)
        for role, third in zip(("query", "key", "value"), thirds, strict=True):
            tensors[f"encoder.layer.0.attention.attention.{role}.{kind}"] = third.clone()
    save_file({f"vit.{k}": v for k, v in tensors.items()}, weights := tmp_path / "m.safetensors")
    config = {"model_type": "vit", "hidden_act": "gelu", "hidden_size": 8, "image_size": 64}
    config |= {"patch_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config |= {"layer_norm_eps": 1e-12, "intermediate_size": 16}
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match=r"Copy preprocessor_config\.json"):
        create("site/vit", weights)
    (tmp_path / "preprocessor_config.json").write_text('{"image_mean": [0.1, 0.2, 0.3]}')

    backbone = restored("site/vit", weights, "pooled", size=None)
    tokens = torch.cat([cls.expand(2, 1, 8), patches(IMAGES).flatten(2).mT], 1) + positions
    torch.testing.assert_close(backbone.reference(IMAGES), norm(layer(tokens))[:, 0])
    assert backbone.recipe.mean == (0.1, 0.2, 0.3)
    larger, _ = create("site/vit", weights, size=96)
    assert larger.weights_sha256 == backbone.recipe.weights_sha256

    (tmp_path / "config.json").write_text('{"model_type": "custom"}')
    with pytest.raises(InputError, match=r"'custom'.*no remote code"):
        create("site/vit", weights)


@pytest.mark.parametrize(
    ("name", "weights_of", "options", "error", "message"),
    [
        ("resnet-18", None, {}, UsageError, "Did you mean resnet18"),
        ("resnet18.nonsense", None, {}, UsageError, "no backbone called"),
        ("my/model.pth", None, {}, UsageError, "Give a file with --weights"),
        ("resnet18", None, {}, InputError, "Could not download.*--weights"),
        ("resnet18", None, {"size": 0}, UsageError, "--size must be from"),
        ("resnet18", "resnet18", {"tap": "layer5"}, UsageError, "Use pooled, stats, layer1"),
        ("resnet18", "resnet50", {}, InputError, "not those of resnet18.*shape"),
        ("resnet18", "resnet34", {}, InputError, "no place for layer1.2"),
        ("resnet18", "test_vit", {}, InputError, "conv1.weight is missing"),
        ("test_vit", "test_vit", {"size": 70}, UsageError, "multiple of 16, such as 64"),
        ("test_vit", "test_vit", {"tap": "layer3"}, UsageError, r"Use pooled, stats\."),
        ("test_convnext", "test_convnext", {"size": 8}, UsageError, "cannot take.*8 pixels"),
    ],
)
def test_bad_choices_are_named(random_timm, name, weights_of, options, error, message):
    weights = weights_of and random_timm(weights_of)[1]
    with pytest.raises(error, match=message):
        create(name, weights, **options)


def test_files_that_are_not_safetensors_are_refused(tmp_path):
    path = tmp_path / "model.pth"
    with pytest.raises(InputError, match="no weights file"):
        create("resnet18", path)
    for content in (b"", b"PK\x03\x04" + bytes(100)):
        path.write_bytes(content)
        with pytest.raises(InputError, match="not a complete safetensors file"):
            create("resnet18", path)


def test_restoring_a_resnet_imports_no_slow_library(random_timm):
    script = (
        "import sys, pathlib, featmem.extract.extractor\n"
        "from tests.extract.helpers import restored\n"
        "restored('resnet18', pathlib.Path(sys.argv[1]))\n"
        "sys.exit(bool({'timm', 'torchvision', 'torch._dynamo'} & set(sys.modules)))"
    )
    command = [sys.executable, "-c", script, random_timm("resnet18")[1]]
    root = __file__.rpartition("tests")[0]
    assert subprocess.run(command, cwd=root, check=False).returncode == 0


def test_a_module_must_come_back_unchanged_and_is_left_alone():
    module = small_cnn().double()
    recipe, weights = create(module)
    assert (recipe.backbone, recipe.shape, recipe.std) == (PYTHON_MODULE, (20,), (1.0, 1.0, 1.0))
    restore_backbone(recipe, weights, module).reference(IMAGES)
    assert module.training
    assert all(p.requires_grad and p.dtype == torch.float64 for p in module.parameters())
    with pytest.raises(InputError, match=r"same nn\.Module again"):
        restore_backbone(recipe, weights)
    with pytest.raises(InputError, match="weights differ"):
        restore_backbone(recipe, weights, small_cnn().double())
    with pytest.raises(InputError, match="rule 2"):
        restore_backbone(replace(recipe, preprocessing=2), weights, module)


def test_a_modules_taps_and_normalisation():
    module = small_cnn().eval().requires_grad_(False)
    module.mean, module.std = 0.25, [1, 2, 3]
    pooled, first = restored(module, tap="pooled"), restored(module, tap="0")
    assert (pooled.recipe.mean, pooled.recipe.std) == ((0.25,) * 3, (1, 2, 3))
    torch.testing.assert_close(pooled.reference(IMAGES), module(IMAGES).mean((2, 3)))
    torch.testing.assert_close(first.reference(IMAGES), module[0](IMAGES))
    torch.testing.assert_close(first.tail()(module[0](IMAGES)), pooled.reference(IMAGES))
    with pytest.raises(UsageError, match="Only a map tap"):
        pooled.tail()


def test_a_module_that_is_no_chain_has_no_tail():
    class Skipping(nn.Module):
        def __init__(self):
            super().__init__()
            self.convolution = nn.Conv2d(3, 3, 1)

        def forward(self, images):
            return images + self.convolution(images)

    with pytest.raises(InputError, match="cannot be cut in two"):
        restored(Skipping(), tap="convolution").tail()
