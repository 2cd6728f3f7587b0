"""Images: a tiny Qwen3.5 against transformers and llama.cpp, and the real SmolVLM through every API."""

import base64
import io
import subprocess

import anthropic
import checkpoints
import numpy as np
import ollama
import openai
import pytest
import torch
import transformers
from checkpoints import VOCABULARY
from peer_context import Context
from peer_images import MARKER, Projector
from PIL import ExifTags, Image, ImageDraw, ImageFont, ImageOps
from support import BINARY, FLOAT, serve

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
STEPS = 6


def noise(width, height, seed=0):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), np.uint8))


def encoded(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()


def message(*parts):
    """A part is a text, or a list with the base64 of one image."""
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": f"data:image/png;base64,{part[0]}"}}
        for part in parts
    ]
    return {"role": "user", "content": content}


@pytest.fixture(scope="module")
def tiny(tmp_path_factory):
    """The model, and the folder that has it as `checkpoint` and as model.gguf with its projector."""
    folder, model = tmp_path_factory.mktemp("tiny"), checkpoints.random_multimodal()
    checkpoints.save_multimodal(model, folder / "checkpoint")
    command = [BINARY, "convert", folder / "checkpoint", "--type", "f32", "-o", folder / "model.gguf"]
    subprocess.run(command, check=True)
    return model, folder


def greedy(server, *parts):
    """The tokens of a short answer, the log-probabilities of all tokens at each, and the prompt's length."""
    settings = {"max_tokens": STEPS, "temperature": 0, "ignore_eos": True, "top_logprobs": VOCABULARY}
    answer = server.post("/v1/chat/completions", messages=[message(*parts)], logprobs=True, **settings)
    entries = answer["choices"][0]["logprobs"]["content"]
    rows = [
        [one["logprob"] for one in sorted(entry["top_logprobs"], key=lambda one: one["id"])]
        for entry in entries
    ]
    return [entry["id"] for entry in entries], np.array(rows), answer["usage"]["prompt_tokens"]


def prompt_with(first, second):
    return f"<|im_start|>user\nSee{first}and{second}Which is the tree?<|im_end|>\n<|im_start|>assistant\n"


@pytest.mark.parametrize("source", ["checkpoint", "model.gguf"])
def test_two_images_and_the_text_after_them_give_the_logits_of_transformers(tiny, source):
    model, folder = tiny
    # One is shrunk a little, and the other stretched.
    images = [noise(170, 100), noise(57, 190, seed=1)]
    with serve("-m", folder / source, "--weight-type", "f32") as server:
        tokens, ours, length = greedy(
            server, "See", [encoded(images[0])], "and", [encoded(images[1])], "Which is the tree?"
        )

    inputs = checkpoints.image_processor()(images, return_tensors="pt")
    assert inputs.image_grid_thw.tolist() == [[1, 6, 10], [1, 12, 4]]
    spans = [f"<|vision_start|>{'<|image_pad|>' * count}<|vision_end|>" for count in [15, 12]]
    prompt = checkpoints.byte_tokenizer().encode(prompt_with(*spans))
    ids = torch.tensor([prompt + tokens[:-1]])
    kinds = (ids == model.config.image_token_id).int()
    expected = model(ids, mm_token_type_ids=kinds, **inputs).logits[0, -STEPS:].log_softmax(-1).numpy()
    gap = np.abs(ours - expected).mean()
    print(f"{source}: mean gap from transformers {gap:.2g}")
    assert length == len(prompt) and gap < FLOAT / 5

    # The test can fail: the order of the images, and their positions, each matter far more than that.
    swapped = checkpoints.image_processor()([ImageOps.mirror(images[0]), images[1]], return_tensors="pt")
    in_a_line = torch.arange(ids.shape[1]).expand(3, 1, -1)
    for wrong in [swapped, {**inputs, "position_ids": in_a_line}]:
        other = model(ids, mm_token_type_ids=kinds, **wrong).logits[0, -STEPS:].log_softmax(-1).numpy()
        assert np.abs(other - expected).mean() > FLOAT


def test_llama_cpp_reads_the_converted_projector_alike(tiny):
    _, folder = tiny
    # These need no resizing, which mtmd does in another way.
    images = [noise(160, 96), noise(64, 192, seed=1)]
    with serve("-m", folder / "model.gguf") as server:
        tokens, ours, _ = greedy(
            server, "See", [encoded(images[0])], "and", [encoded(images[1])], "Which is the tree?"
        )
    context = Context(folder / "model.gguf")
    projector = Projector(folder / "mmproj-model.gguf", context)
    projector.read(projector.chunks(prompt_with(MARKER, MARKER), [np.array(image) for image in images]))
    rows = [context.logits(-1, VOCABULARY)]
    context.feed(tokens[:-1])
    rows += [context.logits(row, VOCABULARY) for row in range(STEPS - 1)]
    gap = np.abs(ours - torch.tensor(np.array(rows)).log_softmax(-1).numpy()).mean()
    print(f"mean gap from llama.cpp {gap:.2g}")
    assert gap < FLOAT


def test_every_form_of_a_file_is_the_picture_that_pillow_shows(tiny):
    picture, exif = noise(96, 160), Image.Exif()
    half_clear = picture.convert("RGBA")
    half_clear.putalpha(noise(96, 160, seed=1).convert("L"))
    grey = picture.convert("L")
    forms = [
        (picture.quantize(), "GIF"),
        (picture.quantize(), "PNG"),
        (grey, "PNG"),
        (picture.convert("1"), "PNG"),
    ]
    cases = [(encoded(image, kind), image.convert("RGB")) for image, kind in forms]
    cases.append((encoded(Image.fromarray(np.array(grey, np.uint16) * 257)), grey.convert("RGB")))
    cases.append((encoded(picture, "WEBP", lossless=True), picture))
    cases.append(
        (encoded(half_clear), Image.alpha_composite(Image.new("RGBA", picture.size, "white"), half_clear))
    )
    for exif[ExifTags.Base.Orientation] in range(2, 9):
        file = encoded(picture, exif=exif)
        cases.append((file, ImageOps.exif_transpose(Image.open(io.BytesIO(base64.b64decode(file))))))
    with serve("-m", tiny[1] / "model.gguf") as server:
        for index, (file, shown) in enumerate(cases):
            assert np.array_equal(
                greedy(server, [file])[1], greedy(server, [encoded(shown.convert("RGB"))])[1]
            ), index


@pytest.fixture(scope="module")
def smolvlm():
    # One tile of a picture is enough for these questions, where the default is seventeen.
    with serve("-hf", SMOLVLM, "--image-max-tokens", "64", "--temp", "0", "-n", "16") as server:
        yield server


def sign(word):
    image = Image.new("RGB", (600, 300), "white")
    ImageDraw.Draw(image).text((300, 150), word, "black", ImageFont.load_default(120), anchor="mm")
    return image


def ask_chat(url, data, question):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none")
    return (
        client.chat.completions.create(model="", messages=[message([data], question)])
        .choices[0]
        .message.content
    )


def ask_responses(url, data, question):
    image = {"type": "input_image", "image_url": f"data:image/png;base64,{data}"}
    turn = {"role": "user", "content": [image, {"type": "input_text", "text": question}]}
    return (
        openai.OpenAI(base_url=f"{url}/v1", api_key="none")
        .responses.create(model="", input=[turn])
        .output_text
    )


def ask_messages(url, data, question):
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
    turn = {"role": "user", "content": [image, {"type": "text", "text": question}]}
    client = anthropic.Anthropic(base_url=url, api_key="none")
    return client.messages.create(model="", messages=[turn], max_tokens=16).content[0].text


def ask_ollama(url, data, question):
    turn = {"role": "user", "content": question, "images": [base64.b64decode(data)]}
    return ollama.Client(url).chat("smolvlm", [turn]).message.content


@pytest.mark.parametrize(
    ("ask", "colour", "word"),
    [
        (ask_chat, "red", "MAPLE"),
        (ask_responses, "blue", "RIVER"),
        (ask_messages, "green", "STONE"),
        (ask_ollama, "yellow", "CLOUD"),
    ],
)
def test_smolvlm_names_a_colour_and_reads_a_word(smolvlm, ask, colour, word):
    plain = encoded(Image.new("RGB", (400, 300), colour))
    assert colour in ask(smolvlm.url, plain, "What colour is this image?").lower()
    assert word in ask(smolvlm.url, encoded(sign(word)), "What word is written here?").upper()


def test_smolvlm_reads_jpeg_files_as_cameras_and_printers_save_them(smolvlm):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 3
    upside_down = encoded(sign("CEDAR").rotate(180), "JPEG", exif=exif, progressive=True)
    assert "CEDAR" in ask_chat(smolvlm.url, upside_down, "What word is written here?").upper()
    for_print = encoded(Image.new("RGB", (400, 300), "red").convert("CMYK"), "JPEG")
    assert "red" in ask_chat(smolvlm.url, for_print, "What colour is this image?").lower()


def test_smolvlm_tiles_a_picture_as_transformers_does():
    image, question = sign("JUNIPER").resize((900, 200)), "What word is written here?"
    with serve("-hf", SMOLVLM, "--weight-type", "f32") as server:
        settings = {"max_tokens": 1, "logprobs": True, "top_logprobs": 3}
        answer = server.post(
            "/v1/chat/completions", messages=[message([encoded(image)], question)], **settings
        )
    processor = transformers.AutoProcessor.from_pretrained(SMOLVLM, backend="pil")
    turn = {"role": "user", "content": [{"type": "image"}, {"type": "text", "text": question}]}
    inputs = processor(
        text=processor.apply_chat_template([turn], add_generation_prompt=True),
        images=[image],
        return_tensors="pt",
    )
    model = transformers.AutoModelForImageTextToText.from_pretrained(
        SMOLVLM, dtype=torch.float32
    ).requires_grad_(False)
    expected = model(**inputs).logits[0, -1].log_softmax(-1)
    top = answer["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
    gap = np.mean([abs(one["logprob"] - expected[one["id"]].item()) for one in top])
    print(f"SmolVLM, {inputs.pixel_values.shape[1]} tiles: mean gap from transformers {gap:.2g}")
    assert answer["usage"]["prompt_tokens"] == inputs.input_ids.shape[1] and gap < FLOAT
