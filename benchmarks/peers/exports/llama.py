"""Writes STEM-F16.gguf and each quantised type from STEM-BF16.gguf, as llama-quantize does."""

import sys
from pathlib import Path

import llama_cpp  # type: ignore[import-not-found]


def main(stem: str) -> None:
    for kind in ("F16", "Q8_0", "Q4_0", "Q4_K_M", "IQ4_NL"):
        if (file := Path(f"{stem}-{kind}.gguf")).exists():
            continue
        options = llama_cpp.llama_model_quantize_default_params()
        options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
        part = file.with_suffix(".part")
        if llama_cpp.llama_model_quantize(f"{stem}-BF16.gguf".encode(), bytes(part), options):
            sys.exit(f"llama.cpp could not write {file}.")
        part.rename(file)


if __name__ == "__main__":
    main(sys.argv[1])
