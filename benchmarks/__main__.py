"""The one command: `python -m benchmarks SUBJECT [NAME] [OPTIONS]`, from the repository's root."""

import importlib
import sys

# Each command's module, and what it measures.
COMMANDS = {
    "headline": ("headline", "the README's table and plot, from what the others have written"),
    "programs": ("programs.__main__", "training, loops and samplers, beside jax.jit and PyTorch"),
    "images": ("images.__main__", "image and sound models, beside ONNX Runtime and PyTorch"),
    "ops": ("ops.__main__", "single ops, beside four peers"),
    "ops peak": ("ops.peak", "products of many rows, beside the CPU's peak arithmetic"),
    "ops gpu": ("ops.gpu", "the CUDA kernels, beside XLA and PyTorch"),
    "ops attention": ("ops.attention", "attention, beside PyTorch"),
    "models": ("models.language_models", "GPT-2 and a Llama, beside plain JAX"),
    "models llama-cpp": ("models.llama_cpp", "GGUF files, beside llama.cpp"),
    "models large": ("models.large_model", "a model of 1B parameters, beside llama.cpp"),
    "models encoder": ("models.encoder", "a sentence encoder, beside ONNX Runtime"),
    "models export": ("models.exported", "three models after jax.export, beside jax.jit"),
    "models startup": ("models.startup", "the time to a first token"),
    "models loading": ("models.loading", "the time and memory of bfc.load"),
    "models others": ("any_model.__main__", "models that others wrote, quantized with no edit"),
    "quality": ("quality.divergence", "divergence against size, beside llama.cpp"),
    "quality gguf": ("quality.gguf_divergence", "one GGUF file, run by us and by llama.cpp"),
    "quality activations": ("quality.activations", "what each way of rounding x costs"),
    "quality calibration": ("quality.calibration_cost", "the time and memory of calibration"),
}


def main() -> None:
    words = sys.argv[1:]
    for count in (2, 1):
        if (command := " ".join(words[:count])) in COMMANDS:
            sys.argv = [f"python -m benchmarks {command}", *words[count:]]
            importlib.import_module(f".{COMMANDS[command][0]}", __package__).main()
            return
    lines = [f"  {command:22}{subject}" for command, (_, subject) in COMMANDS.items()]
    print(__doc__, "", *lines, "", "Each takes --help.", sep="\n")
    if words not in (["-h"], ["--help"]):
        raise SystemExit(2)


if __name__ == "__main__":
    main()
