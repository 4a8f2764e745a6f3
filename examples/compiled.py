"""Compile a classifier to a C library, link it into a small app, and compare the app's answers with `Session`'s.

python examples/compiled.py FOLDER

It needs CMake and a C compiler.
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
import train_shapes

import mnnconv

APP = r"""/* Prints the class of each image in a file. */
#include <stdio.h>

#include "mnn_shapes.h"

int main(int count, char **arguments) {
  static float image[MNN_SHAPES_INPUT_0_ELEMENTS], scores[MNN_SHAPES_OUTPUT_0_ELEMENTS];
  const void *inputs[] = {image};
  void *outputs[] = {scores};
  FILE *images = count == 2 ? fopen(arguments[1], "rb") : NULL;
  if (!images) return 2;

  mnn_shapes *model;
  mnn_shapes_status status = mnn_shapes_create(&model);
  while (!status && fread(image, sizeof image, 1, images) && !(status = mnn_shapes_run(model, inputs, outputs))) {
    int best = 0;
    for (int i = 1; i < MNN_SHAPES_OUTPUT_0_ELEMENTS; i++) best = scores[i] > scores[best] ? i : best;
    printf("%d\n", best);
  }
  if (status) fprintf(stderr, "%s\n", mnn_shapes_explain(model, status));
  mnn_shapes_free(model);
  fclose(images);
  return status != MNN_SHAPES_OK;
}
"""

CMAKE = """cmake_minimum_required(VERSION 3.18)
project(app LANGUAGES C)
add_subdirectory(shapes)
add_executable(app app.c)
target_link_libraries(app PRIVATE mnn_shapes)
"""


def main(folder):
    train_shapes.main(folder)  # writes shapes.onnx
    images, _ = train_shapes.draw(20, np.random.default_rng(1))
    images.tofile(folder / "images.bin")

    mnnconv.convert(folder / "shapes.onnx", folder / "shapes.mnn")
    project = mnnconv.compile_model(folder / "shapes.mnn", folder / "app" / "shapes", shapes=images[:1].shape)
    print(f"{project.library} is for {project.isa}, and uses {', '.join(project.kernels)}")

    (folder / "app" / "app.c").write_text(APP)
    (folder / "app" / "CMakeLists.txt").write_text(CMAKE)
    for arguments in ["-S", "app", "-B", "b"], ["--build", "b", "--parallel"]:
        subprocess.run(["cmake", *arguments], cwd=folder, check=True, stdout=subprocess.DEVNULL)

    printed = subprocess.run([folder / "b" / "app", folder / "images.bin"], check=True, capture_output=True).stdout
    expected = mnnconv.Session(folder / "shapes.mnn").run({"image": images})["probabilities"].argmax(1)
    print(
        f"The app agrees with Session on {np.sum(np.array(printed.split(), int) == expected)} of {len(images)} images"
    )


if __name__ == "__main__":
    main(Path(sys.argv[1]))
