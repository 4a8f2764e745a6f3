/* Runs the model on files of raw tensors, and times it. Its exit codes are those of mnnconv. */
#include <errno.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>

#include "../include/mnn_model.h"
#include "../kernels/engine/system.h"

enum { WRONG_USAGE = 2, INVALID_FILE = 3, UNSUPPORTED = 4 };
enum { INPUTS = MNN_MODEL_INPUTS, TENSORS = MNN_MODEL_INPUTS + MNN_MODEL_OUTPUTS, MAX_RUNS = 10000000 };

static const char *const labels[TENSORS] = {
@LABELS@
};

typedef struct {
  const char *paths[TENSORS];
  void *data[TENSORS];
  int runs; /* to time */
  double *seconds;
  mnn_model *model;
} job;

static int fail(int code, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  fputs("error: ", stderr);
  vfprintf(stderr, format, arguments);
  fputs("\n", stderr);
  va_end(arguments);
  return code;
}

static int fail_with(const job *j, mnn_model_status status) {
  const bool of_machine = status == MNN_MODEL_UNSUPPORTED_PROCESSOR || status == MNN_MODEL_OUT_OF_MEMORY;
  return fail(of_machine ? UNSUPPORTED : WRONG_USAGE, "%s", mnn_model_explain(j->model, status));
}

static void show_usage(FILE *stream) {
  fputs("Usage: run [--time RUNS] INPUT.bin... OUTPUT.bin...\n\n"
        "Each file holds the elements of one tensor, row-major and little-endian, with no header:\n", stream);
  for (int i = 0; i < TENSORS; i++) fprintf(stream, "  %s\n", labels[i]);
  fputs("\n--time runs the model that many more times, and prints the latency.\n", stream);
}

static const mnn_model_tensor *tensor_at(int index) {
  return index < INPUTS ? mnn_model_input((size_t)index) : mnn_model_output((size_t)(index - INPUTS));
}

/* Devices such as /dev/null may be named twice. Windows gives no inode. */
static bool is_same_file(const char *first, const char *second) {
  struct stat a, b;
  if (stat(first, &a) || stat(second, &b)) return !strcmp(first, second);
  if ((a.st_mode & S_IFMT) != S_IFREG) return false;
  return a.st_ino ? a.st_ino == b.st_ino && a.st_dev == b.st_dev : !strcmp(first, second);
}

static int parse_arguments(job *j, int count, char **words) {
  int files = 0;
  for (int i = 1; i < count; i++) {
    if (!strcmp(words[i], "--time")) {
      char *end = NULL;
      const long runs = ++i < count ? strtol(words[i], &end, 10) : 0;
      if (runs < 1 || runs > MAX_RUNS || *end) return fail(WRONG_USAGE, "--time takes from 1 to %d runs", MAX_RUNS);
      j->runs = (int)runs;
    } else if (words[i][0] == '-') {
      return fail(WRONG_USAGE, "unknown option %s; see --help", words[i]);
    } else if (files++ < TENSORS) {
      j->paths[files - 1] = words[i];
    }
  }
  if (files != TENSORS) {
    fail(WRONG_USAGE, "the model takes %d files, not %d", TENSORS, files);
    show_usage(stderr);
    return WRONG_USAGE;
  }
  for (int i = INPUTS; i < TENSORS; i++)
    for (int earlier = 0; earlier < i; earlier++)
      if (is_same_file(j->paths[i], j->paths[earlier]))
        return fail(WRONG_USAGE, "an output would replace %s, which is named twice", j->paths[earlier]);
  return 0;
}

static int read_input(const job *j, int index) {
  const char *path = j->paths[index];
  const size_t wanted = tensor_at(index)->bytes;
  unsigned char *data = j->data[index];
  FILE *file = fopen(path, "rb");
  if (!file) return fail(INVALID_FILE, "cannot read %s: %s", path, strerror(errno));
  const size_t found = fread(data, 1, wanted, file);
  const bool has_more = found == wanted && fgetc(file) != EOF;
  const int error = ferror(file) ? errno : 0;
  fclose(file);
  if (error) return fail(INVALID_FILE, "cannot read %s: %s", path, strerror(error));
  if (found < wanted || has_more)
    return fail(INVALID_FILE, "%s has %s%.0f bytes, but is for %s", path, has_more ? "more than " : "", (double)found,
                labels[index]);
  for (size_t i = 0; tensor_at(index)->dtype == MNN_MODEL_BOOL && i < wanted; i++)
    if (data[i] > 1) return fail(INVALID_FILE, "%s holds %d, but is for %s", path, data[i], labels[index]);
  return 0;
}

static int write_output(const job *j, int index) {
  const size_t bytes = tensor_at(index)->bytes;
  FILE *file = fopen(j->paths[index], "wb");
  const bool written = file && fwrite(j->data[index], 1, bytes, file) == bytes;
  if (file && !fclose(file) && written) return 0;
  return fail(INVALID_FILE, "cannot write %s: %s", j->paths[index], strerror(errno));
}

static mnn_model_status run_once(job *j) {
  return mnn_model_run(j->model, (const void *const *)j->data, j->data + INPUTS);
}

static int ascending(const void *a, const void *b) {
  const double first = *(const double *)a, second = *(const double *)b;
  return (first > second) - (first < second);
}

static void time_runs(job *j) {
  for (int i = 0; i < j->runs; i++) {
    const double start = seconds_now();
    run_once(j);
    j->seconds[i] = seconds_now() - start;
  }
  qsort(j->seconds, (size_t)j->runs, sizeof *j->seconds, ascending);
  const double median = (j->seconds[(j->runs - 1) / 2] + j->seconds[j->runs / 2]) / 2;
  printf("median %.4f ms, min %.4f ms, max %.4f ms, runs %d, threads %d\n", 1e3 * median, 1e3 * j->seconds[0],
         1e3 * j->seconds[j->runs - 1], j->runs, MNN_MODEL_THREADS);
}

static int work(job *j) {
  mnn_model_status status = mnn_model_create(&j->model);
  if (status) return fail_with(j, status);
  if (!(j->seconds = calloc((size_t)j->runs + 1, sizeof *j->seconds))) return fail_with(j, MNN_MODEL_OUT_OF_MEMORY);
  for (int i = 0; i < TENSORS; i++)
    if (!(j->data[i] = aligned_allocate(CACHE_LINE, imax(1, (isize)tensor_at(i)->bytes))))
      return fail_with(j, MNN_MODEL_OUT_OF_MEMORY);

  int code = 0;
  for (int i = 0; i < INPUTS && !code; i++) code = read_input(j, i);
  if (!code && (status = run_once(j))) code = fail_with(j, status);
  for (int i = INPUTS; i < TENSORS && !code; i++) code = write_output(j, i);
  if (!code && j->runs) time_runs(j);
  return code;
}

int main(int count, char **words) {
  for (int i = 1; i < count; i++)
    if (!strcmp(words[i], "--help") || !strcmp(words[i], "-h")) {
      show_usage(stdout);
      return 0;
    }
  job j = {0};
  int code = parse_arguments(&j, count, words);
  if (!code) code = work(&j);
  for (int i = 0; i < TENSORS; i++) aligned_free(j.data[i]);
  free(j.seconds);
  mnn_model_free(j.model);
  return code;
}
