"""Quantises the cases with each format's own packer, and dequantises them with its own reader.

    pip install torch accelerate compressed-tensors
    pip install --no-deps auto-gptq==0.7.1 autoawq==0.2.9
    python -m tests.models.loading.quantized.make_fixtures [CASE...]

ct_w4a16_reordered needs compressed-tensors==0.13.0: later versions no longer write activation order.
"""

import copy
import importlib
import importlib.util
import json
import re
import sys
import tempfile
import types

import numpy as np
import torch
from safetensors.torch import load_file, save_file

from tests.models.loading.quantized.cases import ANSWERS, CASES, FOLDER, write_floats
from tests.models.make_fixtures import load
from tests.models.reference import KEPT_LOGITS, TOKEN_IDS

ALWAYS_LEFT = r"embed|wte|wpe|lm_head|gate$|router$|in_proj_[ab]+$"  # what these writers never touch


def module_of(name):
    """Without running its package's __init__, which wants a GPU or an older transformers."""
    parts = name.split(".")
    for count in range(1, len(parts)):
        if (parent := ".".join(parts[:count])) not in sys.modules:
            sys.modules[parent] = importlib.util.module_from_spec(importlib.util.find_spec(parent))
    return importlib.import_module(name)


def linear(weight):
    layer = torch.nn.Linear(weight.shape[1], weight.shape[0], bias=False)
    layer.weight.data = weight.clone()
    return layer


def shuffled_groups(size, group_size):
    return (torch.randperm(size) // group_size).int()


def compressed_tensors(floats, settings):
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = torch.nn.Module()  # with a Linear for each expert, as llm-compressor builds it
    for name, weight in floats.items():
        if weight.ndim == 2 and name.endswith(".weight"):
            *path, last, _ = name.split(".")
            parent = model
            for step in path:
                if not hasattr(parent, step):
                    parent.add_module(step, torch.nn.Module())
                parent = getattr(parent, step)
            weight = weight.bfloat16()
            is_table = last == "embed_tokens"
            parent.add_module(
                last, torch.nn.Embedding.from_pretrained(weight) if is_table else linear(weight)
            )
    apply_quantization_config(model, QuantizationConfig.model_validate(copy.deepcopy(settings)))
    layers = {name: layer for name, layer in model.named_modules() if hasattr(layer, "weight_scale")}
    for layer in layers.values():
        arguments, weight = layer.quantization_scheme.weights, layer.weight.data
        if hasattr(layer, "weight_g_idx"):
            layer.weight_g_idx.data = shuffled_groups(weight.shape[1], arguments.group_size)
            weight = weight[:, layer.weight_g_idx.argsort()]
        rows, columns = layer.weight_scale.shape if layer.weight_scale.ndim == 2 else (1, 1)
        height, width = arguments.block_structure or (len(weight) // rows, weight.shape[1] // columns)
        blocks = padded(weight, (height, width)).reshape(rows, height, columns, width)
        scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), arguments)
        layer.weight_scale.data = scale.reshape(layer.weight_scale.shape).bfloat16()
        layer.weight_zero_point.data = zero.reshape(layer.weight_scale.shape)
        if hasattr(layer, "input_scale"):
            layer.input_scale.data.fill_(torch.rand(()) / 50 + 0.02)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    packed = {f"{name}.{key}": x.clone() for name in layers for key, x in layers[name].state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        compressor.update_config(folder)
        with open(f"{folder}/config.json") as file:
            settings = json.load(file)["quantization_config"]
    for layer in layers.values():  # so that it dequantises in float32
        layer.weight_scale.data = layer.weight_scale.data.float()
    compressor.decompress_model(model)
    return packed, {f"{name}.weight": layer.weight.data for name, layer in layers.items()}, settings


def padded(weight, block):
    return torch.nn.functional.pad(weight, (0, -weight.shape[1] % block[1], 0, -len(weight) % block[0]))


def fp8(name, weight, settings):
    from transformers import FineGrainedFP8Config
    from transformers.integrations.finegrained_fp8 import Fp8Dequantize, Fp8Quantize

    config = FineGrainedFP8Config(**{"weight_block_size": None, **settings})
    quantizer = types.SimpleNamespace(quantization_config=config)
    whole = padded(weight, config.weight_block_size or (1, 1))  # it takes no short blocks, as DeepSeek has
    values, scales = Fp8Quantize(quantizer).convert({"weight": whole}).values()
    floats = Fp8Dequantize(quantizer)._dequantize_one(values, scales, torch.float32)
    crop = tuple(map(slice, weight.shape))
    packed = {"weight": values[crop], "weight_scale_inv": scales}
    if config.activation_scheme == "static":  # Mistral's form has these names, and AutoFP8's the others
        names = ("weight_scale_inv", "activation_scale")
        names = names if "weight_block_size" in settings else ("weight_scale", "input_scale")
        packed = {"weight": values, names[0]: scales.reshape(()), names[1]: torch.rand(()) / 50 + 0.02}
    return packed, floats[crop]


def rounded(weight, groups, bits, is_symmetric):
    """The nearest weight that the integers can hold, with its scales and zero points, both [out, groups]."""
    by_group = weight[:, groups.argsort()].reshape(len(weight), groups.max() + 1, -1)
    low, high, top = by_group.amin(2), by_group.amax(2), 2**bits - 1
    scales = ((2 * torch.maximum(high, -low) if is_symmetric else high - low) / top).half().float()
    zeros = torch.full_like(scales, 2 ** (bits - 1)) if is_symmetric else (-low / scales).round()
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, top)
    return (codes - zeros[:, groups]) * scales[:, groups], scales, zeros


def awq(name, weight, settings):
    gemm, size = module_of("awq.modules.linear.gemm"), settings["group_size"]
    weight, scales, zeros = rounded(weight, torch.arange(weight.shape[1]) // size, 4, False)
    layer = gemm.WQLinear_GEMM.from_linear(linear(weight), 4, size, scales=scales.T, zeros=zeros.T)
    return layer.state_dict(), gemm.dequantize_gemm(
        layer.qweight, layer.qzeros, layer.scales.float(), 4, size
    ).T


def gptq(name, weight, settings):
    for pattern, changes in settings.get("dynamic", {}).items():
        settings = settings | changes if re.match(pattern[2:], name) else settings
    (size_out, size_in), bits = weight.shape, settings["bits"]
    size = size_in if settings["group_size"] == -1 else settings["group_size"]
    groups = shuffled_groups(size_in, size) if settings["desc_act"] else (torch.arange(size_in) // size).int()
    weight, scales, zeros = rounded(weight, groups, bits, settings["sym"])

    def pack(zeros):  # always with a bias, as AutoGPTQ makes it
        kernel = module_of("auto_gptq.nn_modules.qlinear.qlinear_cuda")
        layer = kernel.QuantLinear(bits, size, size_in, size_out, True)
        layer.pack(linear(weight), scales, zeros.clone(), groups)
        return layer

    layer = pack(zeros)
    packed = {**layer.state_dict(), "scales": layer.scales.half()}
    if settings.get("checkpoint_format") == "gptq_v2":  # which differs only in not taking 1 off
        packed["qzeros"] = pack(zeros + 1).qzeros
    floats = layer.float()(torch.eye(size_in)).T
    torch.testing.assert_close(floats, weight, rtol=0, atol=1e-6)
    return packed, floats


def mxfp4(floats, settings):
    """transformers packs only on a GPU. compressed-tensors has the same layout."""
    from compressed_tensors.compressors.nvfp4.helpers import pack_fp4_to_uint8
    from compressed_tensors.quantization import FP4_E2M1_DATA
    from transformers.integrations.mxfp4 import convert_moe_packed_tensors

    packed, dequantized = {}, {}
    for name in filter(re.compile(r"experts\.\w+_proj$").search, floats):
        blocks = floats[name].mT.unflatten(2, (-1, 32))
        exponents = (blocks.abs().amax(3) / 6).log2().ceil()
        numbers = FP4_E2M1_DATA.cast_to_fp4(blocks / exponents.exp2()[..., None])
        pair = (
            pack_fp4_to_uint8(numbers.reshape(-1, 32)).reshape(*exponents.shape, 16),
            (exponents + 127).byte(),
        )
        packed |= {f"{name}_blocks": pair[0], f"{name}_scales": pair[1]}
        dequantized[name] = convert_moe_packed_tensors(*pair, dtype=torch.float32)
    return packed, dequantized, settings


def layer_by_layer(floats, settings, left):
    packed, dequantized = {}, {}
    for key, weight in floats.items():
        name = key.removesuffix(".weight")
        if weight.ndim == 2 and not re.search(f"{ALWAYS_LEFT}|{left or '^$'}", name):
            turn = torch.t if ".c_" in name else torch.clone  # GPT-2's Conv1D is [in, out]
            writer = {"fp8": fp8, "awq": awq, "gptq": gptq}[settings["quant_method"]]
            tensors, weight = writer(name, turn(weight), settings)
            packed |= {
                f"{name}.{own}": x
                for own, x in tensors.items()
                if f"{name}.{own}" not in floats or own == "weight"
            }
            dequantized[key] = turn(weight)
    return packed, dequantized, settings


def record(case, folder):
    torch.manual_seed(0)
    *_, settings, left = CASES[case]
    path = write_floats(folder, case) / "model.safetensors"
    floats = {name: x.clone() for name, x in load_file(path).items()}
    if whole := {"compressed-tensors": compressed_tensors, "mxfp4": mxfp4}.get(settings["quant_method"]):
        packed, dequantized, settings = whole(floats, settings)
    else:
        packed, dequantized, settings = layer_by_layer(floats, settings, left)
    for name, weight in dequantized.items():
        assert weight.dtype == torch.float32 and 0 < (weight - floats[name]).norm() < 0.2 * weight.norm(), (
            name
        )
    notes = {"quantization_config": json.dumps(settings), "replaced": json.dumps(list(dequantized))}
    save_file({name: x.contiguous() for name, x in packed.items()}, FOLDER / f"{case}.safetensors", notes)
    save_file({name: x.contiguous() for name, x in (floats | dequantized).items()}, path, {"format": "pt"})
    logits = load(folder)(torch.tensor(TOKEN_IDS[None])).logits[0]
    logprobs = logits.log_softmax(1)[range(len(TOKEN_IDS) - 1), TOKEN_IDS[1:]]
    answers = dict(np.load(ANSWERS)) if ANSWERS.exists() else {}
    answers = {name: x for name, x in answers.items() if name.partition(".")[0] in CASES}
    answers |= {f"{case}.logits": logits[:, KEPT_LOGITS].numpy(), f"{case}.logprobs": logprobs.numpy()}
    np.savez_compressed(ANSWERS, **answers)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for case in sys.argv[1:] or [case for case in CASES if case != "ct_w4a16_reordered"]:
        with torch.no_grad(), tempfile.TemporaryDirectory() as folder:
            record(case, folder)
