import sys

import numpy as np
import pytest
import torch
from peft import get_peft_model_state_dict
from scripts import figure, read_video, run, run_here
from transformers import T5Config, T5EncoderModel, T5Tokenizer

from examples import mp4
from tests.models.subjects import Ltx
from tests.models.workflows import lora_config
from tools.random_models import ltx_pipeline

SCRIPT = "generate_video.py"
SMALL = ("--num-frames", 9, "--height", 64, "--width", 96, "--steps", 3)
TINY = ("--random-weights", "tiny", *SMALL)


def frames_of(path, *arguments):
    run_here(SCRIPT, *arguments, "--dtype", "float32", "--output", path).succeeded()
    return read_video(path)[0]


def distance(first, second):
    return np.abs(first - second).mean()


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """A tiny pipeline saved as the published ones are, with a text encoder and their schedule."""
    pipe = ltx_pipeline("tiny", "cpu", torch.float32)
    words = ("<pad>", "</s>", "<unk>", "▁", "▁fox", "▁sea")
    width = pipe.transformer.config.caption_channels
    torch.manual_seed(0)
    pipe.register_modules(
        tokenizer=T5Tokenizer(vocab=[(word, 0.0) for word in words], extra_ids=0),
        text_encoder=T5EncoderModel(T5Config(vocab_size=len(words), d_model=width, d_ff=32, num_layers=1)),
        scheduler=type(pipe.scheduler)(use_dynamic_shifting=True, shift_terminal=0.1),
    )
    folder = tmp_path_factory.mktemp("ltx")
    pipe.save_pretrained(folder)
    return folder


def test_a_batch_writes_one_readable_file_a_video(tmp_path, device):
    result = run(SCRIPT, *TINY, "--device", device, "--batch-size", 2, "--fps", 12, cwd=tmp_path)

    output = result.succeeded()
    assert "random weights" in output
    assert "modules patched" in output
    assert "3/3" in result.stderr
    assert min(figure(output, label) for label in ("Time", "Step", "Throughput")) > 0
    assert f"GiB {'of RAM' if device == 'cpu' else 'allocated'}" in output
    assert sorted(path.name for path in tmp_path.iterdir()) == ["video-0.mp4", "video-1.mp4"]
    (first, fps), (second, _) = map(read_video, sorted(tmp_path.iterdir()))
    assert first.shape == second.shape == (9, 64, 96, 3)
    assert fps == 12
    assert distance(first, second) > 5


@pytest.fixture(scope="module")
def lora(tmp_path_factory):
    pipe, folder = ltx_pipeline("tiny", "cpu", torch.float32), tmp_path_factory.mktemp("lora")
    pipe.transformer.add_adapter(lora_config(Ltx()))
    weights = {name: 4 * each for name, each in get_peft_model_state_dict(pipe.transformer).items()}
    pipe.save_lora_weights(folder, transformer_lora_layers=weights, weight_name="a style.safetensors")
    return folder / "a style.safetensors"


@pytest.mark.parametrize("memory", [(), ("--low-memory",)], ids=["usual", "low memory"])
def test_a_lora_has_its_stock_effect(tmp_path, device, lora, memory):
    path, arguments = tmp_path / "out.mp4", (*TINY, "--device", device, "--warmup-iterations", 0, *memory)
    stock = frames_of(path, *arguments, "--lora", lora, "--no-optimized-kernels")
    patched, without = (
        frames_of(path, *arguments, "--lora", lora, "--lora-scale", scale) for scale in (1, 0)
    )
    assert distance(patched, stock) < distance(without, stock) / 2  # the encoder adds some noise


def test_a_file_that_is_no_lora_is_named(tmp_path):
    (tmp_path / "notes.safetensors").write_text("no tensors")
    result = run_here(
        SCRIPT, *TINY, "--lora", tmp_path / "notes.safetensors", "--output", tmp_path / "out.mp4"
    )
    assert "argument --lora: cannot load" in result.stderr
    assert not (tmp_path / "out.mp4").exists()


def test_patched_and_stock_draw_the_same_video(tmp_path, device):
    path, arguments = tmp_path / "out.mp4", (*TINY, "--device", device)
    patched = frames_of(path, *arguments, "--use-optimized-kernels")
    stock = frames_of(path, *arguments, "--no-optimized-kernels", "--warmup-iterations", 0)
    reseeded = frames_of(path, *arguments, "--seed", 1)
    # The encoder turns a pixel's last bit into some noise.
    assert distance(patched, stock) < distance(patched, reseeded) / 2


def test_a_comparison_has_the_stock_video_on_the_left(tmp_path, device):
    path, arguments = tmp_path / "out.mp4", (*TINY, "--device", device, "--warmup-iterations", 0)
    arguments = (*arguments, "--dtype", "bfloat16", "--output", path)
    run_here(SCRIPT, *arguments, "--no-optimized-kernels").succeeded()
    stock = read_video(path)[0]
    output = run_here(SCRIPT, *arguments, "--compare", "--int8", "linear").succeeded()
    left, right = np.split(read_video(path)[0], 2, axis=2)
    assert "Large GEMMs run in INT8" in output
    assert output.count("Throughput") == 2
    assert figure(output, "PSNR") > 25
    assert max(distance(left, stock), distance(right, stock)) < distance(stock[::-1], stock) / 2


@pytest.mark.parametrize(
    ("flag", "others"),
    [
        ("--compare", ["--no-optimized-kernels"]),
        ("--int8", ["--fp8", "--dtype", "bfloat16"]),
        ("--fp8", ["--dtype", "float32"]),
    ],
)
def test_a_precision_that_cannot_be_had_is_named(tmp_path, flag, others):
    assert (
        f"argument {flag}: "
        in run_here(SCRIPT, *TINY, flag, *others, "--output", tmp_path / "out.mp4").stderr
    )


def test_a_checkpoint_follows_the_prompt(tmp_path, checkpoint, device):
    path, arguments = tmp_path / "out.mp4", ("--model", checkpoint, *SMALL, "--device", device)
    fox = frames_of(path, *arguments, "--prompt", "fox " * 100, "--guidance-scale", 50)
    sea = frames_of(path, *arguments, "--prompt", "sea " * 100, "--guidance-scale", 50, "--vae-tiling")
    assert fox.shape == sea.shape == (9, 64, 96, 3)
    assert distance(fox, sea) > 5


def test_a_checkpoint_loads_in_the_dtype_asked_for(tmp_path, checkpoint):
    path, arguments = tmp_path / "out.mp4", ("--model", checkpoint, *SMALL, "--device", "cpu")
    # A guidance this strong overflows fp16 and no other dtype.
    arguments += ("--guidance-scale", 1e9, "--output", path)
    run_here(SCRIPT, *arguments, "--dtype", "float16").assert_blames("--dtype", "NaNs in float16")
    assert not path.exists()
    run_here(SCRIPT, *arguments, "--dtype", "float32").succeeded()


@pytest.mark.gpu
def test_offload_draws_the_same_video(tmp_path, checkpoint):
    path, arguments = tmp_path / "out.mp4", ("--model", checkpoint, *SMALL)
    resident, reseeded = frames_of(path, *arguments), frames_of(path, *arguments, "--seed", 1)
    assert distance(resident, frames_of(path, *arguments, "--cpu-offload")) < distance(resident, reseeded) / 2


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--width", "wide"), "invalid int"),
        (("--image", "folder.mp4"), "cannot read folder.mp4"),
        (("--steps", 0), "at least 1"),
        (("--batch-size", 0), "at least 1"),
        (("--warmup-iterations", -1), "at least 0"),
        (("--guidance-scale", "nan"), "at least 1"),
        (("--no-optimized-kernels", "--use-optimized-kernels"), "not allowed"),
        (("--device", "cuda:99"), "there is no cuda:99"),
        (("--device", "gpu"), "must be cpu, cuda or cuda:N"),
        (("--output", "missing/video.mp4"), "No such file or directory"),
        (("--output", "folder.mp4"), "Is a directory"),
        (("--output", "video.gif"), "must end in .mp4"),
        (("--model", "./missing"), "neither a folder nor a Hub repo id"),
        (("--model", "folder.mp4"), "not a folder with a model_index.json"),
    ],
)
def test_bad_input_is_named(k, arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "folder.mp4").mkdir()
    blamed = [word for word in arguments if str(word).startswith("--")][-1]
    run_here(SCRIPT, "--model", "./missing", *arguments).assert_blames(blamed, words)
    assert [path.name for path in tmp_path.iterdir()] == ["folder.mp4"]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (("--height", 500), "multiple of 32, got 500; try 480 or 512"),
        (("--width", 0), "try 32 or 64"),
        (("--num-frames", 48), "multiple of 8 plus 1, got 48; try 41 or 49"),
        (("--steps", 1), "at least 2"),
    ],
)
def test_what_the_model_does_not_take_is_named_before_it_loads(checkpoint, arguments, words, tmp_path):
    result = run_here(SCRIPT, "--model", checkpoint, *arguments, "--output", tmp_path / "out.mp4")
    result.assert_blames(arguments[0], words)
    assert result.stdout == ""


def test_offload_needs_a_gpu():
    run_here(SCRIPT, *TINY, "--device", "cpu", "--cpu-offload").assert_blames("--cpu-offload", "needs a GPU")


def test_a_missing_writer_is_found_before_the_model_loads(tmp_path, monkeypatch):
    for module in ("imageio_ffmpeg", "cv2"):
        monkeypatch.setitem(sys.modules, module, None)
    earlier = tmp_path / "video.mp4"
    earlier.write_bytes(b"an earlier video")
    result = run_here(SCRIPT, *TINY, "--output", earlier)
    result.assert_blames("--output", "pip install imageio-ffmpeg")
    assert result.stdout == ""
    assert earlier.read_bytes() == b"an earlier video"


@pytest.mark.parametrize(("present", "absent"), [("imageio_ffmpeg", "cv2"), ("cv2", "imageio_ffmpeg")])
def test_either_writer_keeps_colours_and_order(present, absent, tmp_path, monkeypatch):
    pytest.importorskip(present)
    monkeypatch.setitem(sys.modules, absent, None)
    red_green_blue = np.eye(3, dtype=np.uint8)[:, None, None] * np.full((3, 32, 64, 3), 200, np.uint8)
    mp4.find_writer()(tmp_path / "colours.mp4", red_green_blue, 10)
    frames, fps = read_video(tmp_path / "colours.mp4")
    assert fps == 10
    assert distance(frames, red_green_blue) < 5


@pytest.mark.slow
@pytest.mark.parametrize("kernels", ["--use-optimized-kernels", "--no-optimized-kernels"])
def test_compile_draws_the_same_video(kernels, tmp_path, device):
    path, arguments = tmp_path / "out.mp4", (*TINY, "--device", device, "--dtype", "float32", kernels)
    eager, reseeded = frames_of(path, *arguments), frames_of(path, *arguments, "--seed", 1)
    result = run(SCRIPT, *arguments, "--compile", cwd=tmp_path, TORCH_LOGS="graph_code,recompiles")
    result.succeeded()
    assert "TRACED GRAPH" in result.stderr
    assert "Recompiling" not in result.stderr.partition("Denoising")[2]
    assert distance(read_video(tmp_path / "video.mp4")[0], eager) < distance(eager, reseeded) / 2
