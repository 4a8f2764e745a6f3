/* The plan, for model.c. A run's buffers are the arena, the inputs, the outputs and then the weights. */
#define FEATURES (@FEATURES@)
#define PROCESSOR "@PROCESSOR@"
#define ARENA_BYTES @ARENA_BYTES@
#define MESSAGE_BYTES @MESSAGE_BYTES@
#define COMMANDS @COMMANDS@

static const port ports[] = {
@PORTS@
};

static const char *fault_message(isize failed_command) {
  switch (failed_command) {
@FAULTS@    default: return NULL;
  }
}

@KERNEL_DECLARATIONS@

static const declaration *const kernels[] = {
@KERNELS@  NULL,
};

/* Each command is as kernels/engine/encoded.h describes. */
static const size_t encoded_commands[] = {
@WORDS@
  0,
};
