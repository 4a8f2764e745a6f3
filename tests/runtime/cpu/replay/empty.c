/* Stands in for a kernel set that no test asks this build for. */
#include "kernel.h"

const declaration *const SYMBOL(table)[] = {NULL};
