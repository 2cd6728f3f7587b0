"""A real model on the GPU that SHOHIN_TEST_DEVICE names, which is lavapipe in CI."""

import os
import re
import subprocess

from support import BINARY, TEXT, stand_in

DEVICE = os.environ.get("SHOHIN_TEST_DEVICE", "vulkan")


def shohin(command, device, kind, *flags):
    model = stand_in("plain", "135M", "--type", kind)
    done = subprocess.run(
        [BINARY, command, "-m", model, "--device", device, *flags], input="", capture_output=True, text=True
    )
    assert done.returncode == 0 and f"; {device}" in done.stderr.lower(), done.stderr
    return done.stdout


def test_smollm_answers():
    question = ["-p", "What is the capital of France?", "--temp", "0", "-n", "8"]
    assert "capital of France is Paris" in shohin("run", DEVICE, "q8_0", *question)


def test_its_perplexity_is_the_cpu_s():
    def perplexity(device):
        report = shohin("perplexity", device, "f16", "-f", TEXT, "-c", "256", "--chunks", "1")
        return float(re.search(r"PPL = ([\d.]+)", report)[1])

    on_gpu, on_cpu = perplexity(DEVICE), perplexity("cpu")
    print(f"perplexity: {on_gpu} on {DEVICE}, {on_cpu} on the CPU")
    assert abs(on_gpu / on_cpu - 1) < 0.003
