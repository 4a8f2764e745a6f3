/* Reading and writing at positions that are data. */
#include <string.h>

#include "../loops.h"

/* `table` is dense [outer][cells] and `list` dense [outer][count], in elements of `bytes` bytes. Row i of `indices`
   names the cell of element i of the list, by `depth` coordinates within `sizes`. A negative coordinate counts from the
   end, and one out of range is a fault. An item is an element of the list, which is written; or with `scatter` read. */
KERNEL(gather,
  char *table, *list; const int32_t *indices; isize cells, count, bytes, scatter, depth, sizes[MAX_RANK];
);

/* Gives -1 if it is out of range. */
INLINE isize find_cell(const int32_t *coordinates, const isize *sizes, isize depth) {
  isize cell = 0;
  for (isize d = 0; d < depth; d++) {
    const isize index = coordinates[d] < 0 ? coordinates[d] + sizes[d] : coordinates[d];
    if (index < 0 || index >= sizes[d]) return -1;
    cell = cell * sizes[d] + index;
  }
  return cell;
}

static void gather(const gather_arguments *arguments, isize begin, isize end, worker *self) {
  const gather_arguments p = *arguments; /* a copy, which no store can alias */
  for (isize item = begin, outer = begin / p.count, i = begin % p.count; item < end; item++) {
    const isize cell = find_cell(p.indices + i * p.depth, p.sizes, p.depth);
    if (cell < 0) {
      self->fault = true;
      return;
    }
    char *in_table = p.table + (outer * p.cells + cell) * p.bytes, *in_list = p.list + item * p.bytes;
    char *to = p.scatter ? in_table : in_list, *from = p.scatter ? in_list : in_table;
    if (p.bytes == 4) memcpy(to, from, 4);
    else memcpy(to, from, (size_t)p.bytes);
    if (++i == p.count) i = 0, outer++;
  }
}
