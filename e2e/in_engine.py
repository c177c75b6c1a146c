"""Functions that a scenario has the driver run in the engine's process."""

import random


def sleep_and_wake(driver):
    driver.llm.sleep(level=1)
    driver.llm.wake_up()


def sleep_and_reload(driver):
    driver.llm.sleep(level=2)
    driver.llm.wake_up()
    driver.llm.collective_rpc("reload_weights", kwargs={"weights_path": f"{driver.llm.model_config.model}-next"})


def load_checkpoints_from_now_on(driver):
    driver.llm.collective_rpc("update_config", args=({"load_config": {"load_format": "auto"}},))


def update_weights(driver):
    """This one is for SGLang."""
    updated, message = driver.update_weights(f"{driver.model}-next")
    assert updated, message


def empty_gpu_cache(driver):
    """A page is held until its copy to the host has ended, which only a later step notices."""
    for token in range(100, 150):
        driver.score([[token] * 3], [2], False)
        if driver.llm.reset_prefix_cache():
            return
    raise RuntimeError("the connector kept pages of the GPU's cache")


def acceptance(driver):
    counts = {metric.name: metric.value for metric in driver.llm.get_metrics() if hasattr(metric, "value")}
    return counts["vllm:spec_decode_num_accepted_tokens"] / counts["vllm:spec_decode_num_draft_tokens"]


def embed(driver, prompts):
    results = driver.llm.embed([{"prompt_token_ids": prompt} for prompt in prompts], use_tqdm=False)
    return [result.outputs.embedding for result in results]


def picture():
    """Noise, of a size that needs no resizing."""
    from PIL import Image

    return Image.frombytes("RGB", (384, 256), random.Random(0).randbytes(384 * 256 * 3))


def score_with_image(driver, before, afters, new_tokens):
    config = driver.llm.model_config.hf_config
    if config.model_type == "gemma3":
        image = [config.boi_token_index]
    else:
        image = [config.vision_start_token_id, config.image_token_id, config.vision_end_token_id]
    prompts = [before + image + after for after in afters]
    return driver.score(prompts, [new_tokens] * len(prompts), True, image=picture())


def score_with_processed_image(driver, before, afters, new_tokens):
    """This one is for SGLang, which would tokenize a prompt anew if it had to process the image."""
    from transformers import AutoProcessor

    processor = AutoProcessor.from_pretrained(driver.model)
    qwen = f"<|vision_start|>{processor.image_token}<|vision_end|>"
    image = processor(text=[getattr(processor, "boi_token", qwen)], images=[picture()], return_tensors="pt")
    pixels = {name: image[name] for name in ("pixel_values", "image_grid_thw") if name in image}
    prompts = [before + image["input_ids"][0].tolist() + after for after in afters]
    images = [[pixels | {"format": "processor_output"}] for _ in prompts]
    requests = driver.score(prompts, [new_tokens] * len(prompts), True, image_data=images)
    placeholder = image["input_ids"].mode().values.item()
    for request in requests:  # In place of an image's token, SGLang scores token 0.
        for at in [at for at in request.logprobs if request.tokens[at] == placeholder]:
            del request.logprobs[at]
    return requests
