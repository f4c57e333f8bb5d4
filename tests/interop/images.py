"""A prompt with one random image, for each release in releases.py that has a tower."""

import torch

SIDE, PATCH = 16, 4  # In pixels. Every tower makes four tokens of the sixteen patches.
PATCHES = (SIDE // PATCH) ** 2
IMAGE = slice(2, 6)


def prompt_with_image(config):
    """The arguments of the model's forward()."""
    generator = torch.Generator().manual_seed(0)
    tokens = torch.randint(3, 100, (1, 10), generator=generator)
    tokens[0, IMAGE] = config.image_token_id
    pixels = torch.rand(1, 3, SIDE, SIDE, generator=generator)
    grid = torch.tensor([[1, SIDE // PATCH, SIDE // PATCH]])
    types = (tokens == config.image_token_id).long()
    places = torch.cartesian_prod(*[torch.arange(SIDE // PATCH)] * 2)
    qwen = {
        "pixel_values": pixels.view(PATCHES, -1).repeat(1, 2),
        "image_grid_thw": grid,
        "mm_token_type_ids": types,
    }
    inputs = {
        "idefics3": {"pixel_values": pixels[None]},
        "kimi_k25": {"pixel_values": pixels.view(PATCHES, 3, PATCH, PATCH), "image_grid_thw": grid},
        "gemma3": {"pixel_values": pixels, "token_type_ids": types},
        "gemma4": {"pixel_values": pixels.view(1, PATCHES, -1), "image_position_ids": places[None]},
    }
    return {"input_ids": tokens, **inputs.get(config.model_type, qwen)}
