/* The best few of many: top-k, and non-maximum suppression. Both take entries from a heap until they have enough. */
#include "../vector.h"

/* A rank in the upper half and a position in the lower, so that of equal values the earlier is the lesser entry. */
typedef uint64_t entry;

/* Grows with `x`, or with -x if `descending`. The two zeros are equal, and NaN comes last either way. */
INLINE uint32_t rank_of(float x, bool descending) {
  int32_t bits;
  memcpy(&bits, &x, sizeof bits);
  const int32_t magnitude = bits & INT32_MAX, signed_magnitude = (bits < 0) != descending ? -magnitude : magnitude;
  return magnitude > 0x7f800000 ? UINT32_MAX : (uint32_t)signed_magnitude + 0x80000000u;
}

INLINE entry entry_of(uint32_t rank, isize position) { return (entry)rank << 32 | (entry)position; }

static void sink(entry *heap, isize size, isize at) {
  const entry sinking = heap[at];
  for (isize child; (child = 2 * at + 1) < size; at = child) {
    child += child + 1 < size && heap[child + 1] < heap[child];
    if (sinking < heap[child]) break;
    heap[at] = heap[child];
  }
  heap[at] = sinking;
}

static void make_heap(entry *heap, isize size) {
  for (isize at = size / 2; at--;) sink(heap, size, at);
}

/* Removes the least of `size` entries, and gives its position. */
static int32_t take(entry *heap, isize size) {
  const int32_t position = (int32_t)(uint32_t)heap[0];
  heap[0] = heap[size - 1];
  sink(heap, size - 1, 0);
  return position;
}

/* An item is a row of `count` floats, which gives a row of `k` values and one of their positions.
   Scratch: an entry for each of `count`. */
KERNEL(top_k, const float *x; float *values; int32_t *positions; isize count, k, largest;);

/* A rank that at least `k` elements reach: the worst of the best of `k` parts. Few others are usually as good. */
static uint32_t sufficient_rank(const float *x, isize count, isize k, bool descending) {
  uint32_t worst = 0;
  for (isize part = 0, length = count / k; part < k; part++, x += length) {
    uint32_t best = UINT32_MAX;
    for (isize i = 0; i < length; i++) {
      const uint32_t rank = rank_of(x[i], descending);
      best = rank < best ? rank : best;
    }
    worst = best > worst ? best : worst;
  }
  return worst;
}

static void top_k(const top_k_arguments *arguments, isize begin, isize end, worker *self) {
  const top_k_arguments p = *arguments; /* a copy, which no store can alias */
  entry *heap = self->scratch;
  for (isize row = begin; row < end; row++) {
    const float *x = p.x + row * p.count;
    const uint32_t sufficient = sufficient_rank(x, p.count, p.k, p.largest);
    isize size = 0;
    for (isize i = 0; i < p.count; i++) {
      const uint32_t rank = rank_of(x[i], p.largest);
      heap[size] = entry_of(rank, i);
      size += rank <= sufficient;
    }
    make_heap(heap, size);
    for (isize i = row * p.k; i < (row + 1) * p.k; i++) p.values[i] = x[p.positions[i] = take(heap, size--)];
  }
}

/* `boxes` is [batch][count][4] and `scores` [batch][classes][count]. An item is a class of a batch entry. Its row of
   `kept` receives the positions of at most `limit` boxes, then -1s.
   Scratch: a `shelf` for each LANES of `limit`, then an entry for each of `count`. */
KERNEL(suppress, const float *boxes, *scores; int32_t *kept; isize classes, count, limit; float iou, least;);

/* LANES boxes. */
typedef struct {
  unaligned_vf low[2], high[2], area;
} shelf;

INLINE shelf repeated(const float *corners) {
  shelf box;
  for (int axis = 0; axis < 2; axis++) {
    box.low[axis] = vmin(vsplat(corners[axis]), vsplat(corners[2 + axis]));
    box.high[axis] = vmax(vsplat(corners[axis]), vsplat(corners[2 + axis]));
  }
  box.area = vheld((box.high[0] - box.low[0]) * (box.high[1] - box.low[1]));
  return box;
}

/* A box with a NaN has such an area, and so overlaps nothing. */
INLINE bool overlaps(const shelf *box, const shelf *others, isize count, float iou) {
  vf highest = vsplat(-INFINITY);
  for (; count > 0; count -= LANES, others++) {
    vf shared = vsplat(1);
    for (int axis = 0; axis < 2; axis++) {
      const vf side = vbelow(box->high[axis], others->high[axis]) - vabove(box->low[axis], others->low[axis]);
      shared *= vabove(vsplat(0), side);
    }
    const vf ratio = vkeep(shared / (others->area + box->area - shared), count, highest);
    highest = vselect(ratio > highest, ratio, highest);
  }
  return vfold(vabove, highest) > iou;
}

/* Into `lane` and the lanes after it, which are not in use yet. */
INLINE void shelve(const shelf *box, shelf *to, isize lane) {
  for (int axis = 0; axis < 2; axis++) {
    to->low[axis] = vkeep(to->low[axis], lane, box->low[axis]);
    to->high[axis] = vkeep(to->high[axis], lane, box->high[axis]);
  }
  to->area = vkeep(to->area, lane, box->area);
}

static void suppress(const suppress_arguments *p, isize begin, isize end, worker *self) {
  shelf *shelves = self->scratch;
  entry *heap = (entry *)(shelves + ceil_div(p->limit, LANES));
  for (isize item = begin; item < end; item++) {
    const float *boxes = p->boxes + item / p->classes * p->count * 4, *scores = p->scores + item * p->count;
    int32_t *kept = p->kept + item * p->limit;
    isize size = 0, found = 0;
    for (isize i = 0; i < p->count; i++)
      if (scores[i] > p->least) heap[size++] = entry_of(rank_of(scores[i], true), i);
    make_heap(heap, size);
    while (size && found < p->limit) {
      const int32_t position = take(heap, size--);
      const shelf box = repeated(boxes + 4 * (isize)position);
      if (overlaps(&box, shelves, found, p->iou)) continue;
      shelve(&box, shelves + found / LANES, found % LANES);
      kept[found++] = position;
    }
    while (found < p->limit) kept[found++] = -1;
  }
}
