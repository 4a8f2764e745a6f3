/* Commands that were planned in another process, as words: this head, the arguments, and then the relocations. */
#pragma once

#include "program.h"

typedef struct {
  isize kernel; /* a place in the reader's table */
  isize items, tasks, scratch_offset, scratch_bytes;
  isize argument_words, relocation_count;
} command_head;

/* Fills `c`, which then points into the words, and gives the start of the next command. */
static inline const size_t *decode_command(const size_t *words, const declaration *const *kernels, command *c) {
  const command_head *head = (const command_head *)words;
  const isize *arguments = (const isize *)(head + 1);
  *c = (command){
    .run = kernels[head->kernel]->run,
    .arguments = arguments,
    .argument_bytes = head->argument_words * (isize)sizeof(isize),
    .relocations = (const relocation *)(arguments + head->argument_words),
    .relocation_count = head->relocation_count,
    .items = head->items,
    .tasks = head->tasks,
    .scratch_offset = head->scratch_offset,
    .scratch_bytes = head->scratch_bytes,
  };
  return (const size_t *)(c->relocations + c->relocation_count);
}
