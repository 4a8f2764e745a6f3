// Two compiled models in one program, with several instances at once. It prints the name of the first one's input.
#include <atomic>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <thread>
#include <vector>

#include "mnn_first.h"
#include "mnn_second.h"

#define CHECK(condition) ((condition) ? (void)0 : (std::fprintf(stderr, "failed: %s\n", #condition), std::exit(1)))

// The address sanitizer sees the allocations of every thread, and those within the C library.
extern "C" int __sanitizer_install_malloc_and_free_hooks(void (*)(const volatile void *, size_t),
                                                         void (*)(const volatile void *));
static std::atomic<int> allocations;

// Row r of the first table is all r, and that of the second is all -r.
template <typename Model, typename Run> static void look_up(Model *model, Run run, int64_t row, float sign, float *y) {
  const int64_t ids[MNN_FIRST_INPUT_0_ELEMENTS] = {row, 0, row};
  const void *inputs[] = {ids};
  void *outputs[] = {y};
  CHECK(run(model, inputs, outputs) == 0);
  for (size_t i = 0, width = MNN_FIRST_OUTPUT_0_ELEMENTS / 3; i < 3 * width; i++) CHECK(y[i] == sign * ids[i / width]);
}

static void use_both(int64_t row) {
  mnn_first *first;
  mnn_second *second;
  CHECK(mnn_first_create(&first) == MNN_FIRST_OK && mnn_second_create(&second) == MNN_SECOND_OK);
  std::vector<float> y(MNN_FIRST_OUTPUT_0_ELEMENTS);
  for (int i = 0; i < 20; i++) {
    look_up(first, mnn_first_run, row, 1, y.data());
    look_up(second, mnn_second_run, row, -1, y.data());
  }
  mnn_first_free(first);
  mnn_second_free(second);
}

static void run_without_allocating() {
  static float y[MNN_FIRST_OUTPUT_0_ELEMENTS + 1];
  __sanitizer_install_malloc_and_free_hooks([](const volatile void *, size_t) { allocations++; },
                                            [](const volatile void *) {});
  mnn_first *model;
  CHECK(mnn_first_create(&model) == MNN_FIRST_OK);
  std::this_thread::sleep_for(std::chrono::milliseconds(200));  // the sanitizer allocates as a thread starts
  CHECK(allocations.exchange(0) > 0);

  const int64_t out_of_range[] = {0, 99, 0}, too_large[] = {0, int64_t{1} << 40, 0};
  auto status = [&](const void *input, void *output) { return mnn_first_run(model, &input, &output); };
  look_up(model, mnn_first_run, 1, 1, y);
  CHECK(status(out_of_range, y) == MNN_FIRST_INVALID_INPUT);
  CHECK(status(too_large, y) == MNN_FIRST_INVALID_INPUT);
  CHECK(status(nullptr, y) == MNN_FIRST_INVALID_ARGUMENT);
  CHECK(status(out_of_range, reinterpret_cast<char *>(y) + 1) == MNN_FIRST_INVALID_ARGUMENT);
  CHECK(status(y + 2 + reinterpret_cast<uintptr_t>(y) / 4 % 2, y) == MNN_FIRST_INVALID_ARGUMENT);
  CHECK(std::strstr(mnn_first_explain(model, MNN_FIRST_INVALID_ARGUMENT), "overlaps"));
  look_up(model, mnn_first_run, 2, 1, y);
  CHECK(allocations == 0);
  mnn_first_free(model);
}

int main() {
  std::vector<std::thread> threads;
  for (int row = 1; row <= 3; row++) threads.emplace_back(use_both, row);
  for (std::thread &thread : threads) thread.join();
  run_without_allocating();

  CHECK(mnn_first_create(nullptr) == MNN_FIRST_INVALID_ARGUMENT);
  CHECK(mnn_first_run(nullptr, nullptr, nullptr) == MNN_FIRST_INVALID_ARGUMENT);
  mnn_first_free(nullptr);
  const mnn_first_tensor *ids = mnn_first_input(0), *rows = mnn_first_output(0);
  CHECK(!mnn_first_input(MNN_FIRST_INPUTS) && !mnn_first_output(MNN_FIRST_OUTPUTS) && !mnn_first_input(SIZE_MAX));
  CHECK(ids->dtype == MNN_FIRST_INT64 && ids->rank == 1 && ids->shape[0] == 3 && ids->bytes == 24);
  CHECK(rows->dtype == MNN_FIRST_FLOAT32 && rows->rank == 2 && rows->shape[0] * rows->shape[1] == rows->elements);
  std::fputs(ids->name, stdout);
}
