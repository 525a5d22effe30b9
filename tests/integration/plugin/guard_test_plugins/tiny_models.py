"""Models with random weights, small enough for Triton's interpreter, in the current folder."""

import json
from pathlib import Path

import tokenizers
import torch
import transformers
from safetensors.torch import save_file

VOCAB, HIDDEN, POSITIONS = 512, 64, 256
IMAGE_ID, IMAGE_PIXELS = 2, 32
SHAPE = {
    "vocab_size": VOCAB,
    "hidden_size": HIDDEN,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "max_position_embeddings": POSITIONS,
    "initializer_range": 0.2,  # large enough for one wrong token to change the answer
}


def save(name, config):
    torch.manual_seed(0)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(name)
    return str(Path(name).resolve())


def llama():
    return save("llama", transformers.LlamaConfig(**SHAPE))


def sliding_and_full_attention():
    layers = ["sliding_attention", "full_attention"]
    config = transformers.Gemma3TextConfig(**SHAPE, sliding_window=32, layer_types=layers)
    return save("gemma", config)


def llava():
    """An image takes 16 tokens."""
    vision = transformers.CLIPVisionConfig(
        **{name: SHAPE[name] for name in ("hidden_size", "intermediate_size", "num_hidden_layers")},
        num_attention_heads=2,
        image_size=IMAGE_PIXELS,
        patch_size=8,
    )
    text = transformers.LlamaConfig(**SHAPE, architectures=["LlamaForCausalLM"])
    config = transformers.LlavaConfig(
        vision_config=vision, text_config=text, image_token_index=IMAGE_ID, initializer_range=0.2
    )
    torch.manual_seed(0)
    transformers.LlavaForConditionalGeneration(config).save_pretrained("llava")
    words = {"<image>" if n == IMAGE_ID else f"w{n}": n for n in range(VOCAB)}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizers.Tokenizer(tokenizers.models.WordLevel(words, "w0")),
        additional_special_tokens=["<image>"],
    )
    images = transformers.CLIPImageProcessor(size=IMAGE_PIXELS, crop_size=IMAGE_PIXELS)
    transformers.LlavaProcessor(
        images, tokenizer, 8, "default", num_additional_image_tokens=1
    ).save_pretrained("llava")
    return str(Path("llava").resolve())


def eagle():
    config = transformers.LlamaConfig(**SHAPE | {"num_hidden_layers": 1})
    weights = transformers.LlamaModel(config).state_dict()
    weights = {k: v for k, v in weights.items() if k.startswith("layers") and "input_" not in k}
    config.architectures = ["LlamaForCausalLM"]
    config.save_pretrained("eagle")
    save_file(weights | {"fc.weight": torch.randn(HIDDEN, 2 * HIDDEN)}, "eagle/model.safetensors")
    return str(Path("eagle").resolve())


def lora():
    folder, rank = Path("lora").resolve(), 8
    folder.mkdir()
    config = {"r": rank, "lora_alpha": rank, "target_modules": ["o_proj"], "peft_type": "LORA"}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    layer = "base_model.model.model.layers.0.self_attn.o_proj"
    weights = {
        f"{layer}.lora_A.weight": torch.randn(rank, HIDDEN),
        f"{layer}.lora_B.weight": torch.randn(HIDDEN, rank),
    }
    save_file(weights, folder / "adapter_model.safetensors")
    return str(folder)
