"""`make demo`: accelerates two programs, quantizes a model, and then shows the single ops."""

import sys

import demo_accelerating
import demo_quantizing
import demo_serving
import demo_training

REQUIRED_ACCURACY = 0.95

if __name__ == "__main__":
    print("The same functions, with bfc.accelerate in place of jax.jit.\n", flush=True)
    demo_accelerating.run()
    print("Quantizing a model with bfc.quantize_params and bfc.accelerate.\n", flush=True)
    demo_quantizing.run()
    print("Training a squeeze-and-excitation network on scikit-learn's 8 x 8 digits.", flush=True)
    accuracy = demo_training.train()
    print(f"Accuracy on held-out digits: {accuracy:.1%}\n")
    if accuracy < REQUIRED_ACCURACY:
        sys.exit(f"That is below {REQUIRED_ACCURACY:.0%}. Check with: python -m jax_biasfc")
    demo_serving.print_table()
